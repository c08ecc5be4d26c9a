"""Runs whose episodes work in pods of two images, and are graded by hidden tests."""

import pytest

from cluster.harness import signal_container
from cluster.routers import BUSYBOX, DEBIAN, ROUTERS, SESSION_PODS, allow_root, gauge_of, sandbox_with_pods
from support.local import eventually, metrics_of
from support.runs import merged, rows_file
from tasks.inputs import task_row, write_harbor_task
from tasks.runs import checked_episodes, spec_for, write_fixer

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def start(team, folder, path, **changes):
    spec = spec_for(write_fixer(folder / "model"), path)
    team.share(folder)
    allow_root(team)
    own = {"sandbox": sandbox_with_pods(root=True, max=8, warm=2), "training": {"maxSteps": 2}}
    team.apply(team.manifest(**merged(merged(spec, own), changes)))


def test_router_that_is_killed_mid_episode_gives_no_wrong_reward_and_leaves_no_pod(team, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    # Set-up fails in any image but the row's own.
    rows = [
        task_row(DEBIAN, prompt="Mend add.sh on Debian.", setup="test -e /etc/debian_version && sleep 2"),
        task_row(BUSYBOX, prompt="Mend add.sh.", setup="test -e /bin/busybox && sleep 2"),
    ]
    start(team, folder, rows_file(folder, rows * 2))
    team.until(lambda status: status.get("progress", {}).get("step", 0) >= 1)
    (router,) = team.get(*ROUTERS)
    eventually(lambda: gauge_of(router, 'session_pods{stage="Taken"}') > 0, 120, pause=0.05)
    signal_container(team.name, router["metadata"]["name"], "SIGKILL")
    run_dir = team.run_dir(team.until_phase("Succeeded"))
    metrics = metrics_of(run_dir)
    assert (len(checked_episodes(run_dir)), {row["attempt"] for row in metrics}) == (16, {1})
    assert sum(row["grading/retries"] for row in metrics) > 0
    eventually(lambda: not team.get(*SESSION_PODS))


def test_folder_of_harbor_tasks_is_checked_trained_on_and_benchmarked(team, tmp_path):
    (folder := tmp_path / "inputs").mkdir()
    for name, images in (("tasks", [DEBIAN, BUSYBOX] * 2), ("held-out", [DEBIAN, BUSYBOX])):
        for number, image in enumerate(images):
            write_harbor_task(folder / name / f"{name}-{number}", image)
    (folder / "tasks/tasks-3/solution/solve.sh").write_text("true")
    benchmarks = [{"name": "workflow", "path": str(folder / "held-out"), "samples": 4}]
    start(team, folder, folder / "tasks", preflight={"enabled": True}, benchmarks=benchmarks)
    status = team.until_phase("Succeeded", seconds=1200)
    assert len(checked_episodes(team.run_dir(status))) == 16
    (warning,) = (check for check in status["preflight"]["checks"] if check["name"] == "tasks")
    assert (warning["reason"], "tasks-3" in warning["message"]) == ("SolutionFails", True)
    assert all(0 < each["benchmarks"][0]["score"] < 1 for each in status["checkpoints"])
