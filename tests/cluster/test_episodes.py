"""The examples of users' own environments and workflows, from their ConfigMaps."""

import pytest
import yaml

from episodes.players import batches_of
from support.runs import ROOT, merged

pytestmark = [pytest.mark.cluster, pytest.mark.acceptance]


def test_environment_and_workflow_succeed_with_preflight_and_a_score(team, player):
    team.share(player)
    team.add_volume()
    envelope = {key: team.manifest()["spec"][key] for key in ("storage", "workers", "logging")}
    played = {"name": "environment", "limit": 8}
    own = {
        "own-environment": {"environment": {"maxPromptTokens": 1024}, "benchmarks": [played]},
        "own-workflow": {},
    }
    for name, changes in own.items():
        code, run = yaml.safe_load_all((ROOT / f"examples/{name}.yaml").read_text())
        spec = envelope | changes | {"model": {"name": str(player)}, "training": {"maxSteps": 2}}
        team.apply(code, merged(run, {"spec": spec}))
    for name in ("guessing", "editing"):
        status = team.until_phase("Succeeded", name)
        # Two steps need not beat step 0, so either may be the best.
        assert (status["best"]["throughStep"], status.get("failedBenchmarks", 0)) == (2, 0)
        assert status["progress"]["metrics"]["grading/failed_episodes"] == 0
        assert [len(batch) for batch in batches_of(team.run_dir(status)).values()] == [8, 8]
