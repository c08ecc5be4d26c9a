"""The benchmark Job: its result, its folder, and its comparison with step 0."""

import json
import shutil

import pytest

from benchmarks.bench import LETTER, lcb_row, make_run, run_job, sums
from grpo_api.benchmarks import Score, results_path
from grpo_api.contract import Env, export_path
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.core.errors import RunFailure
from rewards.harness import ADD, closed_port, fenced, read_rows
from support.runs import write_rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("benchmarks")]


@pytest.fixture
def held_out(tmp_path):
    """Twenty problems, of which step N gets N + 2 right."""
    for step in (0, 1, 10):
        write_rows(
            tmp_path / f"{step}.jsonl", [{"completion": "a" if n < step + 2 else "1"} for n in range(20)]
        )
    return {
        "name": "custom",
        "path": write_rows(tmp_path / "held-out.jsonl", sums(20)),
        "reward": LETTER,
        "completionsPath": tmp_path / "{step}.jsonl",
    }


def score(tmp_path, entry, step, model="unused", **spec):
    spec = make_run(model, entry, **spec).spec
    return score_step(spec, tmp_path / "run", label="custom", step=step, devices=(), graders=Graders())


def test_each_step_is_paired_with_step_0(tmp_path, held_out):
    start, lucky, trained = (score(tmp_path, held_out, step) for step in (0, 1, 10))
    assert (start.score, start.problem_count, start.gain, start.gain_low) == (0.1, 20, None, None)
    assert lucky.gain_low < 0 < lucky.gain == 0.05
    assert 0 < trained.gain_low < trained.gain == 0.5 < trained.gain_high
    summary = tmp_path / "run" / results_path("custom", 10) / "summary.json"
    assert Score.model_validate_json(summary.read_bytes()) == trained


def test_a_finished_step_is_reported_again_and_gets_the_gain_that_it_lacked(tmp_path, held_out):
    early = score(tmp_path, held_out, 10)
    (tmp_path / "10.jsonl").unlink()
    assert early.gain is None
    assert score(tmp_path, {**held_out, "gpus": 2}, 10) == early
    score(tmp_path, held_out, 0)
    assert score(tmp_path, held_out, 10).gain == 0.5


def test_results_of_other_settings_are_neither_reported_nor_compared(tmp_path, held_out):
    score(tmp_path, held_out, 0)
    score(tmp_path, held_out, 10)
    changed = score(tmp_path, {**held_out, "reward": {"name": "format", "pattern": ".*"}}, 10)
    assert (changed.score, changed.gain) == (1, None)


def test_only_problems_that_are_the_same_at_both_steps_are_paired(tmp_path, held_out):
    score(tmp_path, held_out, 0)
    write_rows(held_out["path"], [{**row, "prompt": "Easier?"} for row in sums(12)] + sums(20)[12:])
    (tmp_path / "run/pins/benchmark-custom.json").unlink()  # accepts the change
    assert score(tmp_path, held_out, 10).gain == 0
    assert (
        json.loads((tmp_path / "run" / results_path("custom", 10) / "summary.json").read_text())[
            "pairedProblems"
        ]
        == 8
    )


def test_step_0_is_the_starting_model_and_a_later_step_its_export(tmp_path, model):
    rows = [{"task": row["prompt"]} for row in sums(4)]
    entry = {"name": "custom", "path": write_rows(tmp_path / "held-out.jsonl", rows), "reward": LETTER}
    spec = {"dataset": {"path": "train.jsonl", "promptColumn": "task"}, "rollout": {"maxCompletionTokens": 6}}
    export = shutil.copytree(model, tmp_path / "run" / export_path(5))
    for step, folder in ((0, model), (5, export)):
        last = score(tmp_path, entry, step, model, **spec)
        results = tmp_path / "run" / results_path("custom", step)
        assert json.loads((results / "settings.json").read_text())["generation"]["model"] == str(folder)
        assert max(line["tokens"] for line in read_rows(results / "completions.jsonl")) == 6
    assert last.gain_low < last.gain == 0 < last.gain_high
    shutil.rmtree(export)
    assert score(tmp_path, entry, 5, model, **spec) == last
    with pytest.raises(RunFailure, match="no export"):
        score(tmp_path, entry, 6, model, **spec)


def test_the_process_finds_a_users_reward_and_bad_input_is_final(tmp_path, held_out):
    (tmp_path / "own.py").write_text("def half(completions, **_):\n    return [0.5] * len(completions)\n")
    run = make_run("unused", {**held_out, "reward": {"name": "custom", "function": "own:half"}})
    failure = run_job(tmp_path, run, "custom", 0).failure
    assert (failure.reason, failure.is_retryable) == ("RewardFailed", False)
    result = run_job(tmp_path, run, "custom", 0, **{Env.REWARD_PATH: str(tmp_path)})
    assert result.score == Score(score=0.5, stderr=0, problem_count=20)


def test_the_process_grades_in_the_sandbox_and_an_outage_is_retryable(tmp_path, sandbox):
    path = write_rows(tmp_path / "lcb.jsonl", [lcb_row("sum", [("1 2\n", "3\n")])])
    given = write_rows(tmp_path / "given.jsonl", [{"completion": fenced(ADD)}])
    run = make_run("unused", {"name": "lcb_v4", "path": path, "completionsPath": given})
    with closed_port() as url:
        failure = run_job(
            tmp_path, run, "lcb_v4", 0, "--sandbox-wait-seconds=0", **{Env.SANDBOX_URL: url}
        ).failure
    assert (failure.reason, failure.is_retryable) == ("Outage", True)
    assert not (tmp_path / "run" / results_path("lcb_v4", 0) / "summary.json").exists()
    variables = {Env.SANDBOX_URL: sandbox.sandbox_url, Env.SANDBOX_TOKEN: sandbox.sandbox_token}
    assert run_job(tmp_path, run, "lcb_v4", 0, **variables).score.score == 1
