"""`grpo run` with a tool, from preflight to the report."""

import pytest

from support.local import distance, grpo, metrics_of, status_of, train, weights_of
from support.router import need_jail
from support.runs import SUMS, tiny_manifest
from tools.runs import checked_episodes, spec_for, write_caller


@pytest.mark.acceptance
def test_run_is_checked_trained_scored_and_reported(tmp_path):
    need_jail()
    model = write_caller(tmp_path / "model")
    others = {"preflight": {"enabled": True}, "checkpoints": {"every": 4}, "logging": {"completions": True}}
    benchmarks = [{"name": "workflow", "path": str(SUMS), "limit": 16}]
    run_dir = train(tmp_path, tiny_manifest(model, **spec_for(model), **others, benchmarks=benchmarks))
    episodes, status = checked_episodes(run_dir), status_of(run_dir)
    calls = sum(len(turn.calls) for episode in episodes for turn in episode.steps)
    assert sum(8 * row["episodes/tool_calls/python"] for row in metrics_of(run_dir)) == calls
    assert distance(weights_of(model), weights_of(max(run_dir.glob("exports/step-*")))) > 0
    assert any("An episode ran with python." in log.read_text() for log in run_dir.glob("logs/**/*.log"))
    assert [0 < each["benchmarks"][0]["score"] < 1 for each in status["checkpoints"]] == [True, True]
    assert grpo("report", run_dir, "--output", page := tmp_path / "report.html").returncode == 0
    assert "-&gt; result" in page.read_text()
