"""Whole runs on task sets, with a tiny model."""

import shutil

import pytest
import yaml

from episodes.players import batches_of
from grpo_api.contract import Env
from grpo_api.episodes import VERIFIERS_PYTHON
from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.surroundings import Surroundings
from preflight.checking import said, spec_of, troubles
from support.in_process import train_manifest
from support.local import distance, metrics_of, status_of, train
from support.runs import ROOT, SUMS, TINY, tiny_manifest
from task_sets.players import PYTHON, SETS, needs_verifiers

LETTERS = {"name": "verifiers", "taskset": {"id": "letters", "split": "[:64]", "maxPromptTokens": 64}}
NO_ROWS = {"dataset": None, "rewards": None, "episodes": {"groups": 4}}


def whole_run(test):
    return pytest.mark.acceptance(needs_verifiers(test))


@pytest.fixture
def sets_here(monkeypatch):
    monkeypatch.setenv(Env.REWARD_PATH, str(SETS))
    monkeypatch.setenv(VERIFIERS_PYTHON, str(PYTHON))


def test_the_manual_shows_the_examples_task_set():
    code, _ = yaml.safe_load_all((ROOT / "examples/verifiers.yaml").read_text())
    assert code["data"]["short_sums.py"] in (ROOT / "docs/reference/gyms.md").read_text()


@whole_run
def test_run_on_two_ranks_is_checked_learns_and_is_scored_on_held_out_tasks(tiny_model, tmp_path):
    files = {"letters.py": (SETS / "letters.py").read_text()}
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": files}
    run = tiny_manifest(
        tiny_model,
        **NO_ROWS,
        workflow=LETTERS | {"configMap": "code"},
        workers={"nodes": 2},
        training={"maxSteps": 12},
        checkpoints={"every": "100%"},
        preflight={"enabled": True},
        benchmarks=[{"name": "workflow", "split": "[60:124]"}],
    )
    run_dir = train(tmp_path, code, run, env={VERIFIERS_PYTHON: str(PYTHON)})
    logs = "".join(log.read_text() for log in run_dir.rglob("*.log"))
    assert "A scripted episode of 1 turn earned 1" in logs
    assert all(row["reward"] == row["rewards/starts_with_letter/mean"] for row in metrics_of(run_dir))
    (last,) = status_of(run_dir)["checkpoints"][-1]["benchmarks"]
    assert (last["verdict"], last["problems"], last["problemsInTraining"]) == ("Better", 64, 4)


@whole_run
def test_mixture_with_a_task_set_resumes_to_the_same_weights(tiny_model, tmp_path, sets_here):
    rows = {"name": "rows", "dataset": {"path": str(SUMS)}, "rewards": TINY["rewards"]}
    document = tiny_manifest(tiny_model, **NO_ROWS, mixture=[rows, {"name": "set", "workflow": LETTERS}])
    whole = train_manifest(first := tmp_path / "whole", document)
    shutil.copytree(first, second := tmp_path / "resumed")
    for lost in second.glob("*/step-*4"):
        shutil.rmtree(lost)
    (second / "exported.json").unlink()
    assert distance(train_manifest(second, document, attempt=2), whole) == 0
    assert sum(each.tag == "letters" and not each.error for each in batches_of(second)[4]) == 8


@whole_run
def test_preflight_warns_of_a_reward_that_fails_and_of_tasks_that_are_trained_on(tiny_model, sets_here):
    rewards = {"taskset": {"task": {"rewards": {"broken": {"fn": "asyncio.sleep"}}}}}
    held_out = [
        {"name": "workflow", "split": "[:8]"},
        {"name": "workflow", "alias": "b", "split": "test[:8]"},
    ]
    document = tiny_manifest(
        tiny_model, **NO_ROWS, workflow=LETTERS | {"options": rewards}, benchmarks=held_out
    )
    checks = inspect(spec_of(document), Surroundings())
    assert set(troubles(checks)) == {
        ("episodes", "Warning", "RewardFailed"),
        ("benchmarks", "Warning", "ProblemsInTraining"),
    }
    assert "b: 8 tasks can be used" in said(checks, "benchmarks")
