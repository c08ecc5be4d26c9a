import json
import signal

import pytest

from cluster import gate
from cluster.harness import SYSTEM, kubectl, leader, signal_leader
from support.local import condition, distance, eventually, metrics_of, weights_of
from support.runs import ROOT, manifest
from support.vllm import GAP, SYNCED, spied_sidecar

pytestmark = pytest.mark.cluster

STEPS = 40


def suspend(team, value):
    team.kubectl("patch", "grpo/tiny", "--type=merge", "-p", json.dumps({"spec": {"suspend": value}}))


def lose_operator():
    """As when its node goes: the leader hands nothing back. Returns once another replica has the Lease."""
    old = signal_leader("SIGSTOP")
    eventually(lambda: leader() not in ("", old))
    kubectl("-n", SYSTEM, "delete", "pod", old, "--force", "--grace-period=0")


@pytest.mark.acceptance
@pytest.mark.parametrize("engine", ["Transformers", "Sidecar"])
def test_run_survives_one_fault_after_another(team, engine):
    if has_sidecar := engine == "Sidecar":
        team.share(ROOT)
    spec = {
        "workers": {"nodes": 1 if has_sidecar else 2},
        "rollout": spied_sidecar() if has_sidecar else {},
        "rewards": [gate.REWARD],
        "algorithm": {"iterations": 4},
        "training": {"maxSteps": STEPS},
        "checkpoints": {"every": 8},
        "restarts": {"limit": 3, "backoffSeconds": 0},
    }
    holds = {step: gate.hold(team.volume, step) for step in (4, 12, 20, 28, 36)}
    team.apply(gate.CONFIG_MAP, team.manifest(python_path=[f"{gate.MOUNTS}/gate"], **spec))
    last_pod, reasons = spec["workers"]["nodes"] - 1, []

    def note_interruption():
        status = team.until(lambda s: s.get("lastInterruption", {}).get("attempt") == len(reasons) + 1)
        reasons.append(status["lastInterruption"]["reason"])

    def release_once_signalled(held):
        log = f"*/logs/attempt-{len(reasons)}/pod-0/*/*/*/stderr.log"
        eventually(lambda: any("SIGTERM" in file.read_text() for file in team.volume.glob(log)))
        held.unlink()

    gate.until_reached(holds[4])
    team.signal(last_pod, signal.SIGKILL)
    note_interruption()
    holds[4].unlink()

    gate.until_reached(holds[12])
    eventually(lambda: list(team.volume.glob("*/exports/step-000000008")))
    if has_sidecar:
        team.signal(0, signal.SIGKILL, "vllm")  # the attempt goes on once it has restarted
    saving = gate.hold(team.volume, "save")
    holds[12].unlink()
    gate.until_reached(saving)
    team.signal(0, signal.SIGKILL)
    note_interruption()
    saving.unlink()

    gate.until_reached(holds[20])
    team.kubectl("delete", "pod", team.trainer_pod(last_pod), "--wait=false")
    note_interruption()
    release_once_signalled(holds[20])

    gate.until_reached(holds[28])
    suspend(team, True)
    note_interruption()
    release_once_signalled(holds[28])
    eventually(lambda: not team.get("pods"))
    assert team.status()["phase"] == "Suspended"
    suspend(team, False)

    gate.until_reached(holds[36])
    signal_leader("SIGKILL")
    holds[36].unlink()
    status = team.until_phase("Succeeded")

    assert reasons == ["Crashed", "Crashed", "PodDeleted", "Suspended"]
    counts = (status["attempt"]["number"], status["restarts"], status["crashes"])
    assert counts == (len(reasons) + 1, len(reasons) - 1, 0)  # checkpoints have followed the crashes
    run_dir = team.run_dir(status)
    resumed = [json.loads(line)["resumedStep"] for line in (run_dir / "attempts.jsonl").open()]
    assert resumed == [0, 0, 8, 20, 28]
    assert [row["step"] for row in metrics_of(run_dir)] == list(range(1, STEPS + 1))
    if has_sidecar:
        assert max(row[GAP] for row in metrics_of(run_dir) if GAP in row) < SYNCED
        return
    team.add_volume()
    team.apply(team.manifest("calm", **spec))
    final = f"exports/step-{STEPS:09d}"
    calm = team.run_dir(team.until_phase("Succeeded", "calm"))
    assert distance(weights_of(run_dir / final), weights_of(calm / final)) == 0


@pytest.mark.acceptance
def test_queued_run_is_admitted_sent_back_and_deleted_after_its_time_to_live(team):
    def play_kueue(attempt, suspended):
        name = team.until(lambda s: s.get("attempt", {}).get("number") == attempt)["attempt"]["name"]
        team.kubectl(
            "patch", f"job/{name}", "--type=merge", "-p", json.dumps({"spec": {"suspend": suspended}})
        )

    team.apply(team.manifest(scheduling={"queueName": "team"}, ttlSecondsAfterFinished=5))
    team.until_reason("Queued")
    assert not team.get("pods")
    play_kueue(1, False)
    team.until_phase("Running")
    play_kueue(1, True)
    play_kueue(2, False)
    status = team.until_phase("Succeeded")
    assert (status["lastInterruption"]["reason"], status["crashes"]) == ("Preempted", 0)
    eventually(lambda: not team.get("grpo,jobs"))
    assert (team.run_dir(status) / "exports/step-000000004").is_dir()


def test_job_that_is_sent_back_before_its_pod_has_started_is_the_one_admitted_again(team):
    absent = {"image": "localhost/absent:dev", "imagePullPolicy": "Never"}
    team.apply(team.manifest(scheduling={"queueName": "team"}, workers=absent))
    name = team.until_reason("Queued")["attempt"]["name"]
    for is_suspended, reason in ((False, "ImagePullFailed"), (True, "Queued"), (False, "ImagePullFailed")):
        eventually(lambda: bool(team.get("pods")) == is_suspended)  # noqa: B023
        team.kubectl("patch", f"job/{name}", "-p", json.dumps({"spec": {"suspend": is_suspended}}))
        status = team.until_reason(reason)
    assert (status["attempt"]["name"], "lastInterruption" in status) == (name, False)


def test_admission_webhook_that_is_down_shows_in_the_status(team):
    webhook = {
        "name": "absent.example.com",
        "clientConfig": {"service": {"namespace": team.name, "name": "absent"}},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": team.name}},
        "rules": [
            {"apiGroups": ["batch"], "apiVersions": ["v1"], "resources": ["jobs"], "operations": ["*"]}
        ],
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
    team.apply(kind | {"metadata": {"name": team.name}, "webhooks": [webhook]})
    probe = ("create", "job", "probe", "--image=absent", "--dry-run=server")
    eventually(lambda: team.kubectl(*probe, check=False).returncode)
    team.apply(team.manifest(scheduling={"queueName": "team"}))
    assert "absent.example.com" in condition(team.until_reason("WebhookUnavailable"), "Running")["message"]
    kubectl("delete", "mutatingwebhookconfiguration", team.name)
    team.until_reason("Queued")


def test_other_replica_takes_over_and_a_malformed_run_blocks_nobody(team):
    held = {"storage": {"existingClaim": "absent"}}
    # No schema can see that this is not a regular expression.
    team.apply(manifest("malformed", rewards=[{"name": "format", "pattern": "("}], **held))
    lose_operator()
    team.apply(manifest("tiny", **held))
    team.until_reason("ClaimNotFound")
    assert "pattern" in condition(team.until_reason("InvalidSpec", "malformed"), "Running")["message"]
    kubectl("-n", SYSTEM, "rollout", "status", "deployment/grpo-operator")
