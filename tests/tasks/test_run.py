"""`grpo run` on tasks, in a mixture, from preflight to the benchmark."""

import pytest

from support.local import distance, metrics_of, status_of, train, weights_of
from support.router import need_jail
from support.runs import SUMS, rows_file, tiny_manifest
from tasks.inputs import task_rows
from tasks.runs import checked_episodes, spec_for, write_fixer


@pytest.mark.acceptance
@pytest.mark.parametrize("is_mixed", [False, True])
def test_run_is_checked_trained_and_scored(tmp_path, is_mixed):
    need_jail()
    model = write_fixer(tmp_path / "model")
    spec = spec_for(model, rows_file(tmp_path, task_rows()))
    benchmark = {"name": "workflow", "path": rows_file(tmp_path, task_rows(count=16), "held-out.jsonl")}
    if is_mixed:
        own = {"name": "repairs"} | {key: spec[key] for key in ("dataset", "tools", "rewards")}
        sums = {"name": "sums", "dataset": {"path": str(SUMS)}, "rewards": [{"name": "format"}]}
        spec |= {"mixture": [own, sums], "dataset": None, "tools": None, "rewards": None}
        benchmark["source"] = "repairs"
    others = {"preflight": {"enabled": True}, "checkpoints": {"every": 4}, "benchmarks": [benchmark]}
    run_dir = train(tmp_path, tiny_manifest(model, **spec, **others))
    assert checked_episodes(run_dir)
    assert any(name.endswith("test_seconds") for name in metrics_of(run_dir)[0])
    assert distance(weights_of(model), weights_of(max(run_dir.glob("exports/step-*")))) > 0
    assert any("4 tasks were played." in log.read_text() for log in run_dir.glob("logs/**/*.log"))
    scores = [each["benchmarks"][0]["score"] for each in status_of(run_dir)["checkpoints"]]
    assert [0 < score < 1 for score in scores] == [True, True]
