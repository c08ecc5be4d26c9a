"""The checks of a mixture."""

from api.mixture_cases import mixing
from preflight.checking import SUMS, said, troubles
from support.runs import rows_file

LAKE = {"name": "lake", "environment": {"mix": [{"name": "frozen_lake"}], "maxPromptTokens": 10}}


def source(folder, name, rows, **dataset):
    dataset |= {"path": rows_file(folder, rows, f"{name}.jsonl")}
    return {"name": name, "dataset": dataset, "rewards": [{"name": "format", "pattern": ".*"}]}


def errors(checks):
    return [check.message for check in checks if check.level == "Error"]


def test_each_source_is_checked_and_an_epoch_has_the_prompts_of_all(check, tmp_path):
    sources = source(tmp_path, "many", SUMS[:39]), source(tmp_path, "one", SUMS[39:])
    checks = check(**mixing(*sources, training={"maxSteps": None}))
    assert errors(checks) == []
    assert all(f"Source {name}: " in said(checks, "data") for name in ("many", "one"))
    assert "Steps: 20 " in said(checks, "steps")


def test_every_faulty_source_is_named_with_its_own_fields(check, tmp_path):
    sources = source(tmp_path, "good", SUMS), source(tmp_path, "typo", SUMS, promptColumn="problem"), LAKE
    column, puzzle = errors(check(**mixing(*sources)))
    assert column.startswith("Source typo: ")
    assert "spec.mixture[1].dataset.promptColumn" in column
    assert puzzle.startswith("Source lake: spec.mixture[2].environment")


def test_benchmark_is_compared_with_every_source(check, tmp_path):
    sources = source(tmp_path, "first", SUMS[:20]), source(tmp_path, "second", SUMS[20:30])
    path = rows_file(tmp_path, SUMS[28:], "held-out.jsonl")
    held_out = {"name": "custom", "path": path, "reward": {"name": "format"}, "source": "first"}
    checks = check(**mixing(*sources, benchmarks=[held_out]))
    assert ("benchmarks", "Warning", "ProblemsInTraining") in troubles(checks)
    assert "2 of its 12 problems are in training's 30 rows" in said(checks, "benchmarks")


def test_played_benchmarks_take_their_workflow_and_environment_from_their_source(check, tmp_path):
    flow = source(tmp_path, "flow", SUMS[:20]) | {"workflow": {"name": "multi_turn"}}
    lake = {"name": "lake", "environment": {"mix": [{"name": "frozen_lake", "size": 2}]}}
    benchmarks = [
        {"name": "workflow", "path": rows_file(tmp_path, SUMS[19:22], "held-out.jsonl"), "source": "flow"},
        {"name": "environment", "limit": 4, "source": "lake"},
    ]
    found = said(check(**mixing(flow, lake, benchmarks=benchmarks)), "benchmarks")
    assert "workflow: 3 rows can be used" in found
    assert "1 of its 3 problems are in training's 20 rows" in found
    assert "of its 4 puzzles occur" in found
