import json
import math

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_api.findings import NOT_LEARNING
from grpo_trainer.health import History, diagnose, load_history
from health import rates
from health.histories import (
    GAP,
    changed,
    ever_found,
    flat,
    history_of,
    noisy_rows,
    real_log,
    reasons,
    rise_and_fall,
    write_folder,
    write_score,
)
from support.runs import make_spec

HEALTHY = noisy_rows()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("weak-signal", ["NoSignal", "Truncated", "NotImproving", "NoCheckpoints"]),
        ("healthy", []),
        ("too-early", ["TooEarly"]),
    ],
)
def test_real_logs(name, expected):
    assert reasons(load_history(real_log(name))) == expected


def test_real_weak_run_is_told_its_evidence():
    text = " ".join(finding.message for finding in diagnose(load_history(real_log("weak-signal"))))
    for evidence in ("60% over the run", "37% over the run", "every 500 steps but has only 300"):
        assert evidence in text


def test_real_healthy_run_raises_no_alarm_on_its_way():
    assert set(ever_found(json.loads(real_log("healthy").read_text())["log_history"])) == {"TooEarly"}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (HEALTHY, []),
        ([], ["TooEarly"]),
        (HEALTHY[:19], ["TooEarly"]),
        (noisy_rows(60, flat), ["TooEarly"]),
        (noisy_rows(30, lambda at: at), []),
        (noisy_rows(200, flat), ["NotImproving"]),
        (noisy_rows(200, lambda at: 0.7 - at / 2), ["NotImproving"]),
        (changed(HEALTHY, range(201), {"reward": 0.1}), ["NotImproving"]),
        (noisy_rows(200, rise_and_fall, form=lambda _: 0)[:150], ["Collapsed"]),
        (noisy_rows(200, flat, form=lambda at: at), ["RewardHacking"]),
        (changed(HEALTHY, range(150, 201), {"frac_reward_zero_std": 0.5}), ["NoSignal"]),
        (changed(HEALTHY, range(140), {"frac_reward_zero_std": 1.0}), []),
        (changed(HEALTHY[:10], range(11), {"frac_reward_zero_std": 1.0}), ["NoSignal", "TooEarly"]),
        (changed(HEALTHY, range(150, 201), {"completions/clipped_ratio": 0.3}), ["Truncated"]),
        (changed(HEALTHY, range(198, 201), {GAP: 0.08}), ["StaleWeights"]),
    ],
)
def test_made_up_runs(rows, expected):
    assert reasons(history_of(rows)) == expected


@pytest.mark.parametrize("value", [-1e6, 1e6, math.nan, None])
@pytest.mark.parametrize("step", [1, 100, 200])
def test_one_odd_row_changes_nothing(step, value):
    odd = dict.fromkeys(("reward", "rewards/accuracy/mean", "loss", "grad_norm", "kl", GAP), value)
    assert reasons(history_of(changed(HEALTHY, [step], odd))) == []


def test_collapse_names_its_peak():
    [finding] = diagnose(history_of(noisy_rows(200, rise_and_fall)[:150]))
    assert 110 <= finding.since_step <= 130


def test_late_collapse_of_a_long_run_is_found_within_fifty_steps():
    rows = [{"step": n, "reward": min(n / 5000, 0.8) + n % 7 / 50} for n in range(1, 10_051)]
    assert reasons(history_of(changed(rows, range(10_001, 10_051), {"reward": 0.05}))) == ["Collapsed"]


def test_quick_rise_to_a_long_plateau_is_learning():
    rows = [{"step": n, "reward": min(n / 20, 0.8) + n * 37 % 11 / 50} for n in range(1, 5001)]
    assert reasons(history_of(rows)) == []


def test_long_run_gets_longer_to_show_a_rise():
    assert reasons(history_of(noisy_rows(200, flat), total_steps=10_000)) == ["TooEarly"]


def test_old_logs_show_equal_rewards_through_their_spread():
    rows = [{"step": n, "reward": 0.0, "reward_std": 0.0 if n % 4 else 0.3} for n in range(1, 61)]
    assert "at least 74%" in diagnose(history_of(rows))[0].message


@pytest.mark.parametrize(
    ("start", "later", "rollout", "is_stale"),
    [
        (1e-6, 2e-5, {}, False),
        (1e-6, 2e-3, {}, True),
        (1e-2, 3e-2, {}, False),
        (1e-2, 7.5e-2, {}, True),
        (0.5, 0.5, {}, True),
        (1e-6, 0.1, {"topP": 0.9}, True),
        (0.02, 0.2, {"topK": 20}, True),
        (0.02, 0.04, {"topK": 20}, False),
        (0.3, 0.3, {"engine": "Sidecar", "maxLogprobGap": 0.5}, False),
    ],
)
def test_stale_weights_allow_for_precision_and_sampling(start, later, rollout, is_stale):
    rows = [{"step": n, GAP: later if n > 1 else start} for n in range(1, 5)]
    assert ("StaleWeights" in reasons(history_of(rows, make_spec(rollout=rollout)))) == is_stale


@pytest.mark.parametrize(
    ("weights", "is_off_policy"),
    [
        ([0.999, 1.002, 0.97, 1.01], False),
        ([0.999] * 9 + [0.1], False),
        ([0.5, 0.6], False),
        ([0.5, 0.6, 0.9, 0.4], True),
        ([1e-9], True),
        ([1, 1e-24, 1, 1, 0, 1, 1e-20], True),
        ([1] * 9 + [0], False),
        ([1.5, 1.4, 1.7], True),
        ([0.999] * 50 + [0.3] * 6, True),
        ([0.3] * 50 + [0.999] * 6, False),
    ],
)
@pytest.mark.parametrize("spec", [None, make_spec(rollout={"engine": "Sidecar", "overlap": True})])
def test_importance_weights_far_from_1_are_found(spec, weights, is_off_policy):
    rows = [{"step": n, "sampling/importance_sampling_ratio/mean": w} for n, w in enumerate(weights, 1)]
    assert ("OffPolicy" in reasons(history_of(rows, spec))) == is_off_policy


@pytest.mark.parametrize(
    ("staleness", "weight", "is_named"), [(4, 0.5, True), (1, 0.5, False), (4, 2, False)]
)
def test_low_importance_weights_are_put_down_to_a_high_staleness(staleness, weight, is_named):
    spec = make_spec(rollout={"engine": "Sidecar", "overlap": True, "maxStaleness": staleness})
    rows = [{"step": n, "sampling/importance_sampling_ratio/mean": weight} for n in range(1, 5)]
    message = diagnose(history_of(rows, spec))[0].message
    assert (f"batches is {weight}, where" in message, "rollout.maxStaleness" in message) == (True, is_named)


def test_stale_weights_of_a_pool_point_to_its_pods():
    spec = make_spec(rollout={"engine": "Pool", "pool": {"replicas": 2}})
    rows = [{"step": n, GAP: 0.1 if n > 1 else 1e-6} for n in range(1, 5)]
    assert "the logs of the pool's pods" in diagnose(history_of(rows, spec))[0].message


@pytest.mark.parametrize(("every", "expected"), [(500, ["NoCheckpoints"]), (200, []), ("10%", [])])
def test_saves_are_compared_with_the_length_of_the_run(every, expected):
    findings = diagnose(history_of(HEALTHY, make_spec(checkpoints={"every": every}), 200))
    assert [finding.reason for finding in findings] == expected
    assert all("checkpoints.every" in finding.message for finding in findings)


def test_main_reward_is_the_heaviest_that_judges_the_task():
    rows = [row | {"rewards/code/mean": 0.2} for row in HEALTHY]

    def with_code_at(weight):
        rewards = [{"name": "format", "weight": 9}, {"name": "accuracy"}, {"name": "code", "weight": weight}]
        return reasons(history_of(rows, make_spec(rewards=rewards)))

    assert (with_code_at(0.5), with_code_at(2)) == ([], ["RewardHacking"])


@pytest.mark.parametrize(
    ("rows", "scores", "expected"),
    [
        (HEALTHY, {100: 0.4, 200: 0.41}, ["RewardHacking"]),
        (HEALTHY, {200: 0.3}, ["RewardHacking"]),
        (HEALTHY, {200: 0.4}, []),
        (HEALTHY, {20: 0.4, 40: 0.4}, []),
        (HEALTHY, {100: 0.4, 200: 0.5}, []),
        (noisy_rows(200, flat), {200: 0.5}, []),
    ],
)
def test_held_out_scores(tmp_path, rows, scores, expected):
    for step, score in ({0: 0.4} | scores).items():
        write_score(tmp_path, step, score)
    assert reasons(load_history(write_folder(tmp_path, rows))) == expected


@pytest.mark.parametrize("case", [name for name in rates.CASES if name.startswith("healthy")])
def test_healthy_runs_seldom_raise_a_false_alarm(case):
    assert rates.at_the_end(case, 6).total() == 0
    assert set(rates.at_any_step(case, 1)) <= {"NotImproving"}


@pytest.mark.parametrize(
    ("case", "reason"),
    [("flat", "NotImproving"), ("rise and fall", "Collapsed"), ("only the format rises", "RewardHacking")],
)
def test_sick_runs_are_mostly_found(case, reason):
    assert reason in NOT_LEARNING
    assert rates.at_the_end(case, 6)[reason] >= 5


_NAMES = (*HEALTHY[0].keys() - {"step"}, "reward_std", f"rewards/accuracy{'x' * 500}\x1b\ud800")


@settings(phases=[Phase.generate], max_examples=12, deadline=None, database=None, derandomize=True)
@given(
    st.lists(
        st.floats() | st.none() | st.sampled_from(["", "NaN", "x"]) | st.integers(), min_size=1, max_size=30
    )
)
def test_any_values_give_findings_that_a_status_can_hold(values):
    history = History()
    for step in range(1, 131):
        history.add(step, {name: values[(step + i) % len(values)] for i, name in enumerate(sorted(_NAMES))})
    for finding in diagnose(history):
        assert finding.model_dump_json().isprintable()
