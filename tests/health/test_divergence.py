import math

import pytest

from grpo_trainer.health import diagnose
from health.histories import changed, ever_found, history_of, noisy_rows
from support.runs import make_spec

NAN = {"loss": math.nan, "grad_norm": math.nan, "kl": None}
OVERFLOW = {"grad_norm": math.inf}
IDLE = {"loss": 0.0, "grad_norm": 0.0, "kl": None, "reward": None, "frac_reward_zero_std": 1.0}
FLOAT16 = make_spec(model={"dtype": "float16"}, workers={"gpus": 1})


@pytest.mark.parametrize(
    ("bad", "first", "spec", "found_at"),
    [
        (NAN, 1, None, 3),
        (NAN, 30, FLOAT16, 32),
        ({"loss": 0.0, "grad_norm": math.nan, "kl": math.nan}, 30, None, 32),  # Transformers hides a NaN loss
        ({"grad_norm": 1e5}, 2, None, 6),
        ({"kl": 50.0}, 30, None, 34),
        ({"loss": -1e308}, 30, None, 34),
        (OVERFLOW, 30, None, 34),
        (OVERFLOW, 30, FLOAT16, 37),
        (OVERFLOW, 1, FLOAT16, 25),
    ],
)
def test_divergence_is_found_promptly_with_its_first_step(bad, first, spec, found_at):
    rows = changed(noisy_rows(45), range(first, 46), bad)
    assert ever_found(rows, spec)["Diverged"] == found_at
    finding = diagnose(history_of(rows, spec))[0]
    assert (finding.reason, finding.since_step) == ("Diverged", first)


@pytest.mark.parametrize(
    ("odd", "steps", "spec"),
    [
        (NAN, [30], None),
        (NAN, [10, 11, 20, 21, 45], None),
        ({"grad_norm": 1e9, "kl": 1e9, "loss": 1e9}, [30], None),
        (OVERFLOW, range(1, 18), FLOAT16),
        (OVERFLOW, range(1, 18), None),
        (OVERFLOW, range(3, 15), FLOAT16),
        (OVERFLOW, range(30, 36), FLOAT16),
        (IDLE, range(10, 46), None),
        ({"loss": 0.0, "kl": 0.0}, range(1, 46), None),
        ({"grad_norm": 5000.0}, range(1, 46), None),
    ],
)
def test_odd_rows_overflows_and_idle_steps_are_no_divergence(odd, steps, spec):
    assert "Diverged" not in ever_found(changed(noisy_rows(45), steps, odd), spec)


def test_loss_scale_settles_only_once_there_is_something_to_learn():
    rows = changed(changed(noisy_rows(70), range(1, 41), IDLE), range(41, 56), OVERFLOW)
    assert "Diverged" not in ever_found(rows, FLOAT16)


def test_one_odd_batch_is_forgiven_however_often_it_is_reused():
    rows = noisy_rows(64, iterations=8)
    assert "Diverged" not in ever_found(changed(rows, range(33, 41), {"kl": 1e4}))
    assert ever_found(changed(rows, range(33, 65), {"kl": 1e4}))["Diverged"] == 41


def test_slow_explosion_is_found():
    rows = [row | {"grad_norm": 1.1 ** row["step"]} for row in noisy_rows(70)]
    assert "Diverged" in ever_found(rows)


def test_model_that_goes_dead_after_exploding_stays_diverged():
    rows = changed(changed(noisy_rows(60), range(30, 40), {"grad_norm": 1e7}), range(40, 61), IDLE)
    assert diagnose(history_of(rows))[0].since_step == 30


def test_weights_that_are_known_to_be_broken_need_no_second_row():
    assert ever_found(changed(noisy_rows(5), [4], NAN | {"nonfinite_weights": 1}))["Diverged"] == 4
    assert "Diverged" not in ever_found(changed(noisy_rows(5), [4], OVERFLOW | {"nonfinite_weights": 0}))
