import pytest
import yaml

from cluster import pytorchjob_controller
from cluster.harness import kubectl, restart_operator
from support.local import distance, eventually, grpo, weights_of
from support.runs import ROOT

pytestmark = pytest.mark.cluster

CRD = ROOT.parent / "shared/data/kubeflow/pytorchjobs-crd.yaml"


@pytest.fixture(scope="module", autouse=True)
def crd(operator):
    if not CRD.exists():
        pytest.skip("Kubeflow's CRD is not beside the repository")
    kubectl("apply", "--server-side", "-f", CRD)
    eventually(lambda: kubectl("get", "pytorchjobs", check=False).returncode == 0)
    restart_operator()
    yield
    kubectl("delete", "-f", CRD)
    restart_operator()


def test_real_crd_accepts_a_gpu_job_with_sidecars():
    rendered = grpo("render", ROOT / "examples/qwen-code.yaml", "--backend", "PyTorchJob")
    assert "restartPolicy: Always" in rendered.stdout

    done = kubectl(
        "create", "--dry-run=server", "--validate=strict", "-f-", objects=yaml.safe_load_all(rendered.stdout)
    )
    assert "pytorchjob.kubeflow.org/" in done.stdout


def test_pytorchjob_runs_to_the_end(team, tiny_model):
    # The controller's own init container does not meet `restricted`.
    kubectl("label", "--overwrite", "namespace", team.name, "pod-security.kubernetes.io/enforce=baseline")
    team.apply(team.manifest(workers={"nodes": 2}))

    def is_done(status):
        pytorchjob_controller.reconcile(team)
        return status.get("phase") == "Succeeded"

    status = team.until(is_done)
    assert (status["attempt"]["kind"], team.get("jobs")) == ("PyTorchJob", [])
    export = team.run_dir(status) / status["checkpoints"][-1]["path"]
    assert distance(weights_of(export), weights_of(tiny_model)) > 1e-3
    team.kubectl("delete", "grpo/tiny")
    eventually(lambda: not team.get("pytorchjobs,pods"))
