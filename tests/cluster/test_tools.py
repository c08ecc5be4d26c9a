"""A run with a tool, whose sessions are in routers' pods."""

import pytest

from cluster.routers import ROUTERS, gauge_of
from support.local import eventually, metrics_of
from tools.runs import checked_episodes, spec_for, write_caller

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def test_router_that_is_killed_mid_episode_gives_no_wrong_reward(team, tmp_path):
    team.share(model := write_caller(tmp_path / "model", seconds=3))
    sandbox = {"replicas": 1, "workers": 1, "resources": {"requests": {"cpu": "100m"}}}
    team.apply(team.manifest(**spec_for(model), sandbox=sandbox))
    team.until(lambda status: status.get("progress", {}).get("step", 0) >= 1)
    (router,) = team.get(*ROUTERS)
    eventually(lambda: gauge_of(router, "sessions") > 0, pause=0.05)
    team.kubectl("delete", "pod", router["metadata"]["name"], "--grace-period=1")
    run_dir = team.run_dir(team.until_phase("Succeeded"))
    rows = metrics_of(run_dir)
    assert (len(checked_episodes(run_dir)), {row["attempt"] for row in rows}) == (32, {1})
    assert sum(row["grading/retries"] for row in rows) > 0
