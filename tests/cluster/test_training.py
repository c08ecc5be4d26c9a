import json
import time

import pytest

from cluster import gate
from cluster.harness import kubectl, restart_operator
from support.local import condition, distance, eventually, grpo, metrics_of, weights_of
from support.runs import ROOT
from support.vllm import spied_sidecar, steps_out_of_sync

pytestmark = pytest.mark.cluster


def writes():
    """The API server's own count of writes to the kinds that the operator may change."""
    kinds = ("grporuns", "jobs", "configmaps", "persistentvolumeclaims", "networkpolicies", "secrets")
    return sum(
        float(line.rsplit(" ", 1)[1])
        for line in kubectl("get", "--raw", "/metrics").stdout.splitlines()
        if line.startswith("apiserver_request_total")
        and any(f'resource="{kind}"' in line for kind in kinds)
        and any(f'verb="{verb}"' in line for verb in ("POST", "PUT", "PATCH", "APPLY"))
    )


def test_two_pods_train_with_zero3(team, tiny_model):
    holds = [gate.hold(team.volume, step) for step in (1, 3)]
    run = team.manifest(workers={"nodes": 2}, training={"sharding": "ZeRO3"}, rewards=[gate.REWARD])
    team.apply(gate.CONFIG_MAP, run)
    for step, held in zip((1, 3), holds, strict=True):
        team.until(gate.at_step(step))
        header, row = (line.split() for line in team.kubectl("get", "grpo").stdout.splitlines())
        assert (header, row[:3]) == (
            ["NAME", "PHASE", "STEP", "REWARD", "ETA", "BEST", "AGE"],
            ["tiny", "Running", f"{step}/4"],
        )
        held.unlink()
    status = team.until_phase("Succeeded")
    run_dir = team.run_dir(status)
    assert len(list(run_dir.glob("checkpoints/step-000000004/*/zero_pp_rank_*optim_states.pt"))) == 2
    assert distance(weights_of(run_dir / status["checkpoints"][-1]["path"]), weights_of(tiny_model)) > 1e-3
    assert {"AttemptStarted", "Saved", "Complete"} <= {event["reason"] for event in team.get("events")}
    assert json.loads(grpo("status", "tiny", "-n", team.name, "--json").stdout) == team.status()
    assert "Step 4: " in grpo("logs", "tiny", "-n", team.name).stdout

    team.kubectl("wait", "--for=condition=Complete", "jobs", "--all")
    before = writes()
    restart_operator()
    time.sleep(3)
    assert writes() == before


@pytest.mark.acceptance
def test_deleted_children_come_back_and_a_deleted_run_keeps_its_checkpoints(team):
    # A trainer that is held inside a reward cannot save, and would use up its whole grace period.
    run = team.manifest(rewards=[gate.REWARD], workers={"terminationGracePeriodSeconds": 2})
    held = gate.hold(team.volume, 3)
    team.apply(gate.CONFIG_MAP, run)
    gate.until_reached(held)
    first = team.until(gate.at_step(3))
    name = first["attempt"]["name"]
    team.kubectl("delete", f"service/{name}", f"configmap/{name}")
    eventually(
        lambda: team.kubectl("get", f"service/{name}", f"configmap/{name}", check=False).returncode == 0
    )
    team.kubectl("delete", f"job/{name}")
    team.until(lambda status: status["attempt"]["number"] == 2 and status["phase"] == "Running")
    eventually(lambda: "Resuming after step 2" in grpo("logs", "tiny", "-n", team.name).stdout, pause=2)
    assert team.status()["crashes"] == 0

    team.kubectl("delete", "grpo/tiny")
    eventually(lambda: not team.get("pods,jobs,services"))
    assert (team.run_dir(first) / "checkpoints/step-000000002").is_dir()

    held.unlink()
    run["spec"]["storage"] = {"existingClaim": first["storage"]["claimName"]}
    team.apply(run)
    second = team.until_phase("Succeeded")
    assert team.run_dir(second) != team.run_dir(first)
    assert "Resuming" not in grpo("logs", "tiny", "-n", team.name).stdout


def test_what_stops_a_run_shows_in_its_status(team, tmp_path):
    team.claim("single", team.volume, "ReadWriteOnce")
    cases = {
        "ClaimNotShared": {
            "workers": {"nodes": 2},
            "storage": {"className": None, "existingClaim": "single"},
        },
        "Rejected": {"workers": {"affinity": {"nodeAfinity": {}}}},
        "Unschedulable": {"workers": {"nodeSelector": {"gpu": "none"}}},
        "ImagePullFailed": {"workers": {"image": "localhost/absent:dev", "imagePullPolicy": "Never"}},
        "ContainerCannotStart": {"hub": {"readSecretName": "absent"}},
        "MissingColumn": {"dataset": {"promptColumn": "problem"}},
    }
    for reason, changes in cases.items():
        team.add_volume()
        team.apply(team.manifest(reason.lower(), **changes))
    found = {reason: team.until_reason(reason, reason.lower()) for reason in cases}
    assert "nodeAfinity" in condition(found["Rejected"], "Running")["message"]
    assert 'secret "absent" not found' in condition(found["ContainerCannotStart"], "Running")["message"]
    assert [reason for reason, status in found.items() if status["phase"] == "Failed"] == ["MissingColumn"]


@pytest.mark.acceptance
def test_two_pods_train_through_their_sidecars(team):
    rollout = spied_sidecar()
    team.share(ROOT)
    team.apply(team.manifest(workers={"nodes": 2}, training={"sharding": "ZeRO3"}, rollout=rollout))
    metrics = metrics_of(team.run_dir(team.until_phase("Succeeded")))
    assert (len(metrics), steps_out_of_sync(metrics)) == (4, [])
    assert any(row["grad_norm"] > 0 for row in metrics[:-1])
    logs = (grpo("logs", "tiny", "-n", team.name, "--container", "vllm", "--pod", pod) for pod in (0, 1))
    requests = [log.stdout.count("spy: completion request") for log in logs]
    assert (sum(requests), all(requests)) == (2 * 4 * 8, True)
