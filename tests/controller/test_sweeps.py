import asyncio

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from controller.sweep_board import Board
from grpo_api.errors import InputError
from grpo_api.sweep import GRPOSweep
from grpo_api.validation import parse
from grpo_operator.local.folders import save_run
from grpo_operator.local.runner import Place
from grpo_operator.local.sweeps import sweep_here
from grpo_trainer.benchmarks.protocols import with_defaults
from grpo_trainer.runtime.progress import Reporter


def test_runs_take_turns_and_the_best_score_leads():
    board = Board(3, maxConcurrent=2).settle()
    assert board.phases == ["Pending", "Pending", "Waiting"]
    board.report(1, "Succeeded", [0.2, 0.4]).report(2, "Failed").report(3, "Succeeded", [0.7, 0.6])
    lead = board.status.leaderboard[0]
    assert [entry.run for entry in board.status.leaderboard] == ["tune-3", "tune-1", "tune-2"]
    assert (lead.changes, lead.score, lead.stderr, lead.best_step) == ("training.seed=2", 0.7, 0.01, 10)
    assert (board.status.phase, board.status.display.best) == ("Succeeded", "tune-3 (0.700)")


def test_without_a_benchmark_the_reward_ranks_and_a_failed_run_comes_last():
    board = Board(3, benchmarks=(), maxConcurrent=3).settle()
    board.report(1, "Failed", reward=9).report(2, reward=-1).report(3, reward=0.5)
    assert [entry.run for entry in board.status.leaderboard] == ["tune-3", "tune-2", "tune-1"]


HELD_OUT = {"name": "custom", "alias": "aime24", "path": "held-out.jsonl", "reward": {"name": "accuracy"}}


@pytest.mark.parametrize(
    "grid",
    [
        {"rollout.maxCompletionTokens": [4, 64]},
        {"dataset.systemPrompt": ["Be brief.", "Think."]},
        {"dataset.promptColumn": ["prompt", "question"]},
        {"model.chatTemplateArgs": [{"enable_thinking": False}, {"enable_thinking": True}]},
    ],
)
def test_every_run_is_scored_with_the_settings_of_the_template(grid):
    board = Board(2, [HELD_OUT], grid)
    template = parse(GRPOSweep, board.document, "").spec.template.spec
    for spec in (member.run.spec for member in board.members):
        assert with_defaults(spec.benchmarks[0], spec) == with_defaults(template.benchmarks[0], template)
    assert [member.unranked for member in board.members] == [None, None]


def test_run_that_is_scored_otherwise_is_neither_ranked_nor_halted_and_halts_no_other():
    grid = {"benchmarks.0.temperature": [0.6, 1.0, 0.1]}
    board = Board(3, grid=grid, maxConcurrent=3, halving={"firstStep": 10}).settle()
    board.report(1, scores=[0.5]).report(2, scores=[0.9]).report(3, scores=[0.1])
    assert [entry.unranked for entry in board.status.leaderboard] == [
        None,
        *["the benchmark's temperature differs"] * 2,
    ]
    assert (board.status.display.best, board.phases) == ("tune-1 (0.500)", ["Running"] * 3)


def test_rewards_of_different_weights_are_not_ranked():
    board = Board(2, (), {"rewards.0.weight": [2, 10]}, maxConcurrent=2).settle()
    assert board.report(1, reward=1).report(2, reward=5).status.display.best is None


def test_run_that_was_made_without_the_shared_settings_is_not_ranked():
    board = Board(1, [HELD_OUT], {"rollout.maxCompletionTokens": [4]}).settle()
    del board.runs[1]["spec"]["benchmarks"][0]["maxCompletionTokens"]
    assert "maxCompletionTokens" in board.report(1, scores=[0.5]).status.leaderboard[0].unranked


def test_mean_reward_is_that_of_the_newer_half_of_the_batches():
    reporter = Reporter(1)
    for row in [*({"reward": value} for value in (0, 0, 0, 1, 1, 4)), {"loss": 1}, {"reward": float("nan")}]:
        reporter.count_reward(row)
    assert reporter.report().progress.mean_reward == 2


def test_sweep_fails_when_no_run_succeeds():
    assert Board(1).settle().report(1, "Failed").status.condition("Failed").reason == "NoRunSucceeded"


def test_deleted_run_is_not_made_again_and_a_finished_one_keeps_its_score():
    board = Board(2, maxConcurrent=2).settle().report(1, "Succeeded", [0.5])
    board.runs.clear()
    assert (board.settle().phases, board.created) == (["Succeeded", "Deleted"], [1, 2])
    assert board.status.leaderboard[0].score == 0.5


@pytest.mark.parametrize(("stderr", "second"), [(0.01, "Halted"), (0.2, "Running")])
def test_halving_suspends_only_a_run_that_is_clearly_behind(stderr, second):
    board = Board(3, maxConcurrent=2, halving={"firstStep": 20}).settle()
    board.report(1, scores=[0.9, 0.6], stderr=stderr).report(2, scores=[0.1, None, 0.1], stderr=stderr)
    assert board.phases == ["Running", "Running", "Waiting"]
    board.report(2, scores=[0.1, 0.3, 0.1], stderr=stderr)
    assert board.phases == ["Running", second, "Pending" if second == "Halted" else "Waiting"]


def test_halving_keeps_the_better_half_and_a_resumed_run_goes_on():
    board = Board(4, maxConcurrent=4, halving={"firstStep": 10}).settle()
    for number, score in enumerate((0.1, 0.3, 0.5, 0.9), 1):
        board.runs[number]["spec"]["suspend"] = True  # so that all are judged together
        board.report(number, scores=[score])
    for run in board.runs.values():
        run["spec"]["suspend"] = False
    assert board.settle().phases == ["Halted", "Halted", "Running", "Running"]
    board.runs[1]["spec"]["suspend"] = False
    assert board.report(1, scores=[0.1]).phases[0] == "Running"


def test_suspending_the_sweep_undoes_only_its_own_suspensions():
    board = Board(4, maxConcurrent=3).settle()
    board.runs[1]["spec"]["suspend"] = True
    board.document["spec"]["suspend"] = True
    assert (board.report(3, "Succeeded").status.phase, board.created) == ("Suspended", [1, 2, 3])
    assert [run["spec"]["suspend"] for run in board.runs.values()] == [True, True, False]
    board.document["spec"]["suspend"] = False
    assert [run["spec"]["suspend"] for run in board.settle().runs.values()] == [True, False, False, False]


@settings(derandomize=True, max_examples=40, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.integers(1, 3), st.lists(st.sampled_from(["pass", "lost write", "Succeeded", "Failed"]), max_size=20)
)
def test_limit_holds_and_no_run_is_made_twice_whatever_is_lost(limit, moves):
    board = Board(5, maxConcurrent=limit)
    for move in moves:
        live = [run for run in board.runs.values() if "status" not in run]
        assert len(live) <= limit
        if move[0].islower():
            board.step(writes_status=move == "pass")
        elif live:
            live[-1]["status"] = {"phase": move}
    assert board.created == sorted(set(board.created))


def test_run_that_has_failed_halts_no_other():
    board = Board(2, halving={"firstStep": 10}).settle().report(1, "Failed", [0.9])
    assert board.report(2, scores=[0.1]).phases == ["Failed", "Running"]


def test_run_that_is_halted_as_it_ends_gets_its_last_benchmarks():
    board = Board(3, halving={"firstStep": 10}).settle().report(1, "Succeeded", [0.9]).report(2, scores=[0.1])
    assert board.runs[2]["spec"]["suspend"]
    board.runs[2]["status"]["phase"] = "Finishing"
    board.step()
    assert not board.runs[2]["spec"]["suspend"]


def test_local_sweep_that_has_saved_refuses_another_grid(tmp_path):
    old, new = Board(2), parse(GRPOSweep, Board(3).document, "")
    old.step()
    save_run(tmp_path, old.document)
    (tmp_path / "tune-1/checkpoints/step-000000001").mkdir(parents=True)
    place = Place(tmp_path, tmp_path, tmp_path, {"CUDA_VISIBLE_DEVICES": ""}, ())
    with pytest.raises(InputError, match=r": spec\.grid cannot change"):
        asyncio.run(sweep_here(new, place, asyncio.Event(), on_status=print, on_event=print))
