"""Runs across two kubelets. The nodes share only a folder, which stands for a network file system."""

import json
from contextlib import suppress

import psutil
import pytest

from cluster import gate
from cluster.harness import BIN, call, kubectl, state_folder
from support.local import distance, eventually, metrics_of, weights_of

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

STEPS = 16
_TRAINERS = {"matchLabels": {"app.kubernetes.io/component": "trainer"}}
_APART = {
    "weight": 100,
    "podAffinityTerm": {"topologyKey": "kubernetes.io/hostname", "labelSelector": _TRAINERS},
}
SPREAD = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [_APART]}}


def second(action):
    call(BIN / "second.sh", action)


@pytest.fixture
def two_nodes(operator):
    second("up")
    yield
    second("down")
    kubectl("delete", "node", "second")


def nodes_of(team, attempt):
    return sorted(
        pod["spec"].get("nodeName", "") for pod in team.get("pods", f"-lgrpo-operator.dev/attempt={attempt}")
    )


def interruption(team, attempt):
    status = team.until(lambda status: status.get("lastInterruption", {}).get("attempt") == attempt)
    return status["lastInterruption"]


def ranks_on_second():
    first, count = (state_folder() / "second/pid").read_text(), 0
    for process in psutil.Process(int(first)).children(recursive=True):
        with suppress(psutil.Error):
            count += process.cmdline()[-2:] == ["-m", "grpo_trainer"]
    return count


def test_run_across_both_survives_a_drain_a_cut_and_a_node_that_vanishes(team, two_nodes):
    spec = {
        "workers": {"nodes": 2, "affinity": SPREAD},
        "rewards": [gate.REWARD],
        "training": {"maxSteps": STEPS},
        "checkpoints": {"every": 4},
        "restarts": {"limit": 0},
    }
    holds = {step: gate.hold(team.volume, step) for step in (2, 6, 10, 14)}
    team.apply(gate.CONFIG_MAP, team.manifest(**spec))

    gate.until_reached(holds[2])
    assert nodes_of(team, 1) == ["node", "second"]
    kubectl("drain", "second", "--delete-emptydir-data", "--timeout=5s", check=False)  # its pod is held
    assert interruption(team, 1)["reason"] == "Preempted"
    kubectl("uncordon", "second")
    logs = "*/logs/attempt-1/pod-*/*/*/*/stderr.log"
    eventually(lambda: any("SIGTERM" in file.read_text() for file in team.volume.glob(logs)))
    holds[2].unlink()

    gate.until_reached(holds[6])
    assert nodes_of(team, 2) == ["node", "second"]
    second("cut")
    lost = interruption(team, 2)
    assert (lost["reason"], "Node second" in lost["message"]) == ("NodeLost", True)
    team.until(lambda status: status["attempt"]["number"] == 3 and status["phase"] == "Running")
    assert (nodes_of(team, 3), ranks_on_second()) == (["node", "node"], 1)
    second("heal")
    holds[6].unlink()

    gate.until_reached(holds[10])
    eventually(lambda: not ranks_on_second() and len(team.get("node/second")["spec"]["taints"]) == 1)
    team.kubectl("delete", "pod", team.trainer_pod(1), "--grace-period=1")  # to spread them again
    assert interruption(team, 3)["reason"] == "PodDeleted"
    eventually(lambda: not nodes_of(team, 3))
    holds[10].unlink()

    gate.until_reached(holds[14])
    assert nodes_of(team, 4) == ["node", "second"]
    second("down")
    assert interruption(team, 4)["reason"] == "NodeLost"
    holds[14].unlink()
    status = team.until_phase("Succeeded")
    eventually(lambda: not nodes_of(team, 4))

    run_dir = team.run_dir(status)
    resumed = [json.loads(line)["resumedStep"] for line in (run_dir / "attempts.jsonl").open()]
    assert (resumed[1] >= 2, resumed[2:]) == (True, [4, 8, 12])  # only the drain leaves time to save
    assert [row["step"] for row in metrics_of(run_dir)] == list(range(1, STEPS + 1))
    team.add_volume()
    team.apply(team.manifest("calm", **spec))
    calm, final = team.run_dir(team.until_phase("Succeeded", "calm")), f"exports/step-{STEPS:09d}"
    assert distance(weights_of(run_dir / final), weights_of(calm / final)) == 0
