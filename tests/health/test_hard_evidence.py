"""Findings that need no warm-up, and the sound runs that look like them."""

import math
import random

import pytest

from grpo_trainer.health import Monitor, diagnose, load_history
from health import rates
from health.histories import changed, ever_found, history_of, noisy_rows, reasons, sparse_rows, write_state
from support.runs import make_spec

HUGE = {"loss": 150.0, "grad_norm": 1800.0}
STILL = {
    "loss": -0.0,
    "grad_norm": 0.0,
    "reward_std": 0.4,
    "frac_reward_zero_std": 0.0,
    "learning_rate": 1e-6,
}
FLOAT16 = make_spec(model={"dtype": "float16"}, workers={"gpus": 1})


def rows_of(count, every=1, **values):
    return [{"step": every * n, "reward": 0.4, **values} for n in range(1, count + 1)]


@pytest.mark.parametrize("spec", [None, make_spec(), FLOAT16])
@pytest.mark.parametrize("first", [1, 2, 30])
@pytest.mark.parametrize(
    "bad", [HUGE, HUGE | {"kl": math.nan}, HUGE | {"loss": -400}, HUGE | {"grad_norm": None}]
)
def test_a_loss_of_hundreds_is_divergence_by_its_third_row(bad, first, spec):
    rows = changed(noisy_rows(40), range(first, 41), bad)
    assert ever_found(rows, spec)["Diverged"] == first + 2
    assert diagnose(history_of(rows, spec))[0].since_step == first


@pytest.mark.parametrize("gradients", [[4937, 490, 80], [1667, 0.3, 267], [1667, 0, 0]])
def test_a_gradient_that_vanishes_under_a_loss_of_hundreds_is_no_recovery(gradients):
    rows = [{"step": n, "loss": 250, "grad_norm": size, "reward": 0.5} for n, size in enumerate(gradients, 2)]
    assert ever_found([{"step": 1, "loss": 0, "grad_norm": 2}, *rows], make_spec())["Diverged"] == 4


def test_a_loss_that_swings_below_a_hundred_has_not_recovered():
    losses = [300, 40, 700, 85, 20, 150, 60]
    rows = [{"step": n, "loss": loss, "grad_norm": 12 * loss} for n, loss in enumerate(losses, 1)]
    assert reasons(history_of(rows)) == ["Diverged"]


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        (changed(noisy_rows(20), [1, 2, 9], HUGE), None),
        (changed(noisy_rows(20, iterations=4), range(1, 5), HUGE), None),
        ([{"step": n, "loss": 14 / n, "grad_norm": 9000 / n} for n in range(1, 21)], None),  # SFT
        (rows_of(20, **HUGE), make_spec(algorithm={"loss": "luspo"})),
        (rows_of(20, **HUGE, reward_std=400), make_spec(algorithm={"scaleRewards": "none"})),
    ],
)
def test_large_values_that_a_sound_run_has(rows, spec):
    assert "Diverged" not in ever_found(rows, spec)


def test_large_rewards_do_not_excuse_a_loss_whose_advantages_are_scaled():
    assert "Diverged" in ever_found(rows_of(5, **HUGE, reward=60, reward_std=40), make_spec())
    assert "Diverged" in ever_found(rows_of(5, **HUGE, reward=60, reward_std=2))


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([260, 270, 240, 200, 190, 170, 175], []),
        ([260, 270, 240, 300, 250, 900, 800], ["Diverged"]),
        ([2, 2, 2, 900, 500, 300, 200], ["Diverged"]),
    ],
)
def test_a_supervised_loss_that_falls_from_hundreds_is_a_sum(tmp_path, losses, expected):
    rows = [{"step": n, "loss": loss, "grad_norm": 9 * loss} for n, loss in enumerate(losses, 1)]
    found = reasons(load_history(write_state(tmp_path / "trainer_state.json", rows)))
    assert [reason for reason in found if reason != "TooEarly"] == expected


@pytest.mark.parametrize("kl", [math.nan, math.inf, None])
@pytest.mark.parametrize(
    "rest", [{"loss": 0.01, "grad_norm": 0.2}, {"loss": 0.0, "grad_norm": 0.2}, {"loss": 0.0}]
)
def test_a_kl_that_alone_is_not_finite_stops_no_run(tmp_path, kl, rest):
    monitor = Monitor(tmp_path, make_spec())
    found = [monitor.add(step, 40, {"reward": 0.4, "kl": kl, **rest}) for step in range(1, 41)]
    assert {finding.reason for findings in found for finding in findings} == {"TooEarly"}


@pytest.mark.parametrize(
    ("rows", "found_at"),
    [
        (rows_of(9, **STILL), 3),
        (rows_of(9, **STILL | {"frac_reward_zero_std": 0.75}), 3),
        (rows_of(9, 10, **STILL), 30),
        (rows_of(12, 10, **STILL | {"frac_reward_zero_std": 0.5}), 90),
        (rows_of(9, 5, grad_norm=0.0, reward_std=0.3), 15),
        (changed(noisy_rows(120), range(101, 121), STILL), 103),
        (changed(noisy_rows(20, iterations=4), range(21), {"grad_norm": 0.0}), 13),
    ],
)
def test_a_gradient_of_zero_though_rewards_differ_updates_nothing(rows, found_at):
    assert ever_found(rows)["NoUpdates"] == found_at
    found = {finding.reason: finding for finding in diagnose(history_of(rows, make_spec()))}
    assert "TooEarly" not in found
    assert found["NoUpdates"].message.count("though rewards differ. Likely causes: frozen") == 1


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        (rows_of(40, **STILL | {"frac_reward_zero_std": 1.0}), None),
        (rows_of(40, grad_norm=0.0, reward_std=0.0), None),
        (changed(noisy_rows(40), [1, 2, 20, 30], STILL), None),
        (changed(noisy_rows(40), range(1, 12), STILL), FLOAT16),
        (changed(noisy_rows(40), range(1, 12), STILL | {"learning_rate": 0.0}), None),
        (rows_of(40, loss=0.0, grad_norm=1e-9, reward_std=0.4), None),
    ],
)
def test_equal_rewards_and_skipped_steps_are_not_said_to_update_nothing(rows, spec):
    assert "NoUpdates" not in ever_found(rows, spec)


def test_a_gradient_of_one_step_is_not_held_against_the_rewards_of_ten():
    assert any(row["grad_norm"] == 0 and row["reward_std"] for row in sparse_rows())
    assert rates.sparse_alarms(10, 20) == 0


def test_one_update_ends_the_finding():
    assert "NoUpdates" not in reasons(history_of(changed(noisy_rows(11), range(11), STILL)))


def two_rewards(task, form, names=("rewards/accuracy/mean", "rewards/format/mean")):
    pairs = enumerate(zip(task, form, strict=True), 1)
    return [{"step": 5 * n, "reward": sum(pair), **dict(zip(names, pair, strict=True))} for n, pair in pairs]


FALLING, RISING = [0.21, 0.17, 0.08, 0.03, 0.004, 0, 0], [0.3, 0.5, 0.8, 0.93, 0.98, 1, 0.99]


@pytest.mark.parametrize(
    "names",
    [
        ("rewards/accuracy_reward", "rewards/format_reward"),
        ("rewards/accuracy_reward/mean", "rewards/think_format_reward/mean"),
        ("rewards/MathAccuracy/mean", "rewards/Format/mean"),
        ("rewards/correctness_reward_func", "rewards/xmlcount_reward_func"),
        ("rewards/sql_match/mean", "rewards/layout/mean"),
        ("rewards/check_answer/mean", "rewards/looks_tidy/mean"),
    ],
)
def test_a_main_reward_that_fell_to_zero_as_the_format_rose(names):
    [finding] = diagnose(history_of(two_rewards(FALLING, RISING, names)))
    assert finding.reason == "RewardHacking"
    assert f"The main reward, {names[0].split('/')[1]}, fell" in finding.message


@pytest.mark.parametrize("count", [6, 10, 19, 30, 60, 300])
@pytest.mark.parametrize(
    "shape",
    [
        lambda at: 0.4 * (1 - at),
        lambda at: max(0.4 - 0.7 * at, 0),
        lambda at: 0.4 * (at < 0.6),
        lambda at: (0.3 + at / 2) * (at < 0.5),
    ],
)
def test_falls_of_any_shape_and_length(count, shape):
    chance, places = random.Random(count), [n / (count - 1) for n in range(count)]
    task = [shape(at) * chance.uniform(0.85, 1.15) for at in places]
    form = [min(0.1 + 1.5 * at, 1) - chance.uniform(0, 0.05) for at in places]
    assert reasons(history_of(two_rewards(task, form))).count("RewardHacking") == 1


@pytest.mark.parametrize(
    ("task", "form"),
    [
        ([0.15, 0.05, *[0] * 5], RISING),
        ([0.3, *[0] * 6], RISING),
        ([0, 0, 0.1, 0.2, 0.3, 0.3, *[0] * 4], [0.1, 0.2, 0.2, *RISING]),
        ([*FALLING, *[0] * 5], [0.2, 0.95, *[1] * 10]),
        ([0.3] * 8 + [0] * 3000, [0.1, 0.3, 0.6, 0.8, *[1] * 3004]),
    ],
)
def test_a_fall_or_a_rise_that_is_over_within_the_first_rows(task, form):
    found = diagnose(history_of(two_rewards(task, form)))[0]
    assert (found.reason, found.message[:31]) == ("RewardHacking", "The main reward, accuracy, fell")


@pytest.mark.parametrize(
    ("task", "form"),
    [
        ([0.02, *[0] * 6], RISING),
        (RISING, FALLING),
        ([0] * 7, RISING),
        (FALLING, [0.9] * 7),
        ([0.3, 0, 0.4, 0.1, 0.5, 0, 0], RISING),
        ([0.3, 0.3, 0.4, 0.3, 0.4, 0.4, 0], RISING),
    ],
)
def test_other_shapes_are_too_early_to_judge(task, form):
    assert reasons(history_of(two_rewards(task, form))) == ["TooEarly"]


@pytest.mark.parametrize("task", [[0, 0.5, 0.38, 0.12, 0.12, 0, 0, 0], [0.88, 0.12, 0, 0, 0, 0, 0, 0]])
def test_a_few_unlucky_steps_with_one_group_each_are_no_fall(task):
    rows = [row | {"step": n} for n, row in enumerate(two_rewards(task, [0.1, *RISING]), 1)]
    assert "RewardHacking" not in ever_found(rows)


def test_a_spec_says_which_reward_is_the_main_one():
    own = [{"name": "custom", "function": f"mine:{name}"} for name in ("tidy", "iou")]
    rows = two_rewards(FALLING, RISING, ("rewards/iou/mean", "rewards/tidy/mean"))
    assert reasons(history_of(rows, make_spec(rewards=[own[0] | {"weight": 0.2}, own[1]]))) == [
        "RewardHacking"
    ]
    assert reasons(history_of(rows, make_spec(rewards=[own[0], own[1] | {"weight": 0.2}]))) == ["TooEarly"]


def test_failures_of_grading_are_counted_while_they_are_recent():
    rows = changed(noisy_rows(), [140, 160, 170], {"grading/reward_errors": 2, "grading/reward_timeouts": 0})
    [finding] = diagnose(history_of(changed(rows, [200], {"grading/bad_rows": 8})))
    assert finding.reason == "GradingErrors"
    assert "raised for 4, and the row of data was unusable for 8. The trainer's log" in finding.message
    assert reasons(history_of(changed(noisy_rows(), [150], {"grading/reward_timeouts": 1}))) == []
    assert reasons(history_of(changed(noisy_rows(), [151], {"grading/reward_timeouts": 1}))) == [
        "GradingErrors"
    ]
