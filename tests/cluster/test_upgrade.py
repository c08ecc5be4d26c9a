"""`helm upgrade` from the first release, under runs that its operator and its trainer have started."""

import pytest

from cluster import gate
from cluster.harness import SYSTEM, containerd, install, kubectl, leader, state_folder
from support.local import eventually, metrics_of
from support.runs import sweep_manifest

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]

REWARD = {key: value for key, value in gate.REWARD.items() if key != "timeoutSeconds"}


def pods(team):
    """With how often each has restarted."""
    return {
        p["metadata"]["uid"]: p["status"]["containerStatuses"][0]["restartCount"] for p in team.get("pods")
    }


def test_upgrade_under_a_run_and_a_sweep_restarts_nothing_and_loses_nothing(team):
    if not (source := state_folder().parent / "released").exists():
        pytest.skip("bin/build-released.sh has not run; `make acceptance` runs it")
    for name in ("operator", "trainer-cpu"):
        containerd("images", "import", source.with_name(f"grpo-{name}-released.tar"))
    team.kubectl("delete", "resourcequotas", "--all")  # that release's pods request no memory
    holds = [gate.hold(volume, 3) for volume in (team.volume, team.add_volume(), team.add_volume())]
    try:
        install(chart=source / "charts/grpo-operator", tag="released")
        eventually(lambda: len(kubectl("-n", SYSTEM, "get", "pods", "-oname").stdout.split()) == 2)
        own = team.manifest(rewards=[REWARD])
        sweep = sweep_manifest(own, grid={"training.learningRate": [0.01, 0.02]}, maxConcurrent=1)
        team.apply(gate.CONFIG_MAP, own, sweep)
        eventually(lambda: len(team.get("grpo")) == 2)
        names = [run["metadata"]["name"] for run in team.get("grpo")]
        before = {name: team.until(gate.at_step(3), name) for name in names}
        running, old_leader = pods(team), leader()
        assert {pod["spec"]["containers"][0]["image"] for pod in team.get("pods")} == {
            "localhost/grpo-trainer-cpu:released"
        }
    finally:
        install()
    eventually(lambda: leader() not in ("", old_leader) and len(team.get("networkpolicies")) == 2)
    assert pods(team) == running
    for held in holds:
        held.unlink()
    for name, old in before.items():
        new = team.until_phase("Succeeded", name)
        assert (new["attempt"]["name"], new["restarts"], new["startTime"]) == (
            old["attempt"]["name"],
            0,
            old["startTime"],
        )
        assert [entry["step"] for entry in new["checkpoints"]] == [2, 4]
        assert [row["step"] for row in metrics_of(team.run_dir(new))] == [1, 2, 3, 4]
    eventually(lambda: team.get("sweep")[0]["status"]["phase"] == "Succeeded", 600)
    assert [entry["phase"] for entry in team.get("sweep")[0]["status"]["leaderboard"]] == ["Succeeded"] * 2
