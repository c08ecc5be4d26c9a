"""Reports that no honest pod sends. Each is valid JSON that could stop every later pass over its run."""

import json

import pytest

from controller.busy_world import MATH, Busy
from controller.world import World
from grpo_api.findings import Finding
from grpo_api.series import MAX_STEP, Series, count_between, pack
from grpo_api.status import Status

FAILURE = {"reason": "Odd", "message": "", "isRetryable": True, "rank": 0, "time": "2026-01-01T12:00:00Z"}
SCORE = {"score": 0.5, "stderr": 0.1, "problems": 9}


def test_huge_reward_and_loss_are_shown_briefly():
    world = World()
    world.start()
    world.progress(1, reward=-1e300, metrics={"loss": 1.7e308})
    display = world.settle().status.display
    assert (display.reward, display.loss) == ("-1e+300", "1.7e+308")


@pytest.mark.parametrize(
    "odd",
    [{"rank": -1}, {"rank": 2**63}, {"time": "9999-12-31T23:59:59-23:59"}, {"time": "0001-01-01T00:00:00"}],
)
def test_failure_out_of_range_counts_as_a_crash(odd):
    world = World()
    world.end(world.start()[0], 1, json.dumps({"failure": FAILURE | odd}))
    assert world.settle().status.last_interruption.reason == "Crashed"


def scored(world, score):
    for job in world.settle().jobs("bench").values():
        world.end(world.start_pods(job)[0], 0, json.dumps({"score": score}))
    return Status.model_validate(world.settle().status.to_json())


@pytest.mark.parametrize("odd", [{"erroredAnswers": 2**63}, {"gain": -1.7e308, "gainLow": 1.7e308}])
def test_score_out_of_range_is_not_taken(odd):
    assert scored(Busy(benchmarks=MATH), SCORE | odd).checkpoint(0).benchmarks == []


def test_interval_without_a_gain_is_not_shown():
    world = Busy(benchmarks=MATH).drain().save(1)
    assert scored(world, SCORE | {"gainLow": 0.1, "gainHigh": 0.2}).display.best == "0"


def test_starting_model_with_a_gain_can_be_the_best_of_none():
    world = Busy(benchmarks=MATH)
    scored(world, SCORE | {"gain": 0.1, "gainLow": 0, "gainHigh": 0.2})
    world.progress(1, exports=[1], findings=[Finding(reason="Diverged", message="")])
    assert scored(world, SCORE).best.compared == 0


def test_a_billion_exports_are_counted_and_not_listed():
    world = Busy(float, benchmarks=MATH).save(MAX_STEP).drain()
    world.report = world.report.model_copy(update={"exported": [Series(first=1, last=MAX_STEP, stride=1)]})
    assert world.settle().status.best.compared == MAX_STEP


def test_counting_agrees_with_listing():
    steps, but = [2, 4, 6, 7, 10, 13, 16, 40], {4, 5, 16}
    for after in range(20):
        for through in range(42):
            listed = [step for step in steps if after < step <= through and step not in but]
            assert count_between(pack(steps), after, through, but=but) == len(listed)
