import signal

import pytest
import yaml

from cluster import gate, jobset
from cluster.harness import CHART, SYSTEM, call, kubectl, restart_operator
from support.local import condition, eventually, grpo, metrics_of
from support.runs import ROOT

pytestmark = pytest.mark.cluster


@pytest.fixture
def install_crd(operator):
    def install():
        kubectl("create", "-f-", objects=[jobset.crd()])
        eventually(lambda: kubectl("get", "jobsets", check=False).returncode == 0)

    yield install
    kubectl("delete", "crd/jobsets.jobset.x-k8s.io", "--ignore-not-found")
    restart_operator()  # now, and not during the next test


def test_schema_accepts_a_gpu_job_and_the_chart_finds_it(install_crd):
    install_crd()
    asked = "scheduling={queueName: team, schedulerName: volcano, gang: true, topology: {level: rack}}"
    rendered = grpo("render", ROOT / "examples/qwen-code.yaml", "--backend", "JobSet", "--set", asked)
    (built,) = (obj for obj in yaml.safe_load_all(rendered.stdout) if obj["kind"] == "JobSet")
    dry_run = ("create", "--dry-run=server", "--validate=strict", "-f-")
    kubectl(*dry_run, objects=[built])
    built["spec"]["network"]["enableDnsHostnames"] = True
    assert "unknown field" in kubectl(*dry_run, objects=[built], check=False).stderr
    notes = call(
        "helm", "upgrade", "grpo-operator", CHART, "-n", SYSTEM, "--dry-run=server", "--reuse-values"
    ).stdout
    assert "Back ends: JobSet, Job. A run that names none gets JobSet." in notes


@pytest.mark.acceptance
def test_run_waits_for_jobset_to_be_installed_and_then_trains_in_one(team, install_crd):
    held = gate.hold(team.volume, 2)
    workers, restarts = {"nodes": 2, "backend": "JobSet"}, {"limit": 1, "backoffSeconds": 0}
    team.apply(gate.CONFIG_MAP, team.manifest(workers=workers, rewards=[gate.REWARD], restarts=restarts))
    assert "backend to Job" in condition(team.until_reason("BackendNotServed"), "Running")["message"]
    install_crd()

    def until(holds):
        def look(status):
            jobset.reconcile(team)
            return holds(status)

        return team.until(look)

    until(gate.at_step(2))
    (pod,) = team.get("pods", "-lbatch.kubernetes.io/job-completion-index=1")
    team.signal_pod(pod["metadata"]["name"], signal.SIGKILL)
    interruption = until(lambda status: "lastInterruption" in status)["lastInterruption"]
    held.unlink()
    status = until(lambda status: status.get("phase") == "Succeeded")
    assert (interruption["reason"], interruption["rank"]) == ("Crashed", 1)
    assert (status["attempt"]["kind"], status["attempt"]["number"]) == ("JobSet", 2)
    assert [row["step"] for row in metrics_of(team.run_dir(status))] == [1, 2, 3, 4]
    team.kubectl("delete", "grpo/tiny")
    eventually(lambda: not team.get("jobsets,jobs,pods,services"))
