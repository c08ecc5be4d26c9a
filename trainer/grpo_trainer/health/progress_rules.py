"""The findings about where the reward is going: Collapsed, RewardHacking, NotImproving and TooEarly."""

import math
from collections.abc import Mapping

from grpo_api.benchmarks import Score
from grpo_api.findings import Finding
from grpo_api.sft import SFTRunSpec
from grpo_trainer.health.falls import fall_to_zero
from grpo_trainer.health.history import History
from grpo_trainer.health.peak import nearest_to_peak, reward_at
from grpo_trainer.health.reward_roles import main_reward, rival_rewards
from grpo_trainer.health.trend import CLEAR_Z, MIN_ROWS, Collapse, Trend, collapse, rise, trend
from grpo_trainer.health.wording import finding, way_back

_HINT_Z = 1
_RISING_Z = 2
_Z_95 = 1.96


def abandoned_task(history: History) -> Finding | None:
    """Reports a main reward that has fallen to 0 as another rose.

    Their sum may hide it, and it needs no warm-up.
    """
    rewards = history.rewards
    for main, other in rival_rewards(history):
        if (fall := fall_to_zero(rewards[main])) and (risen := rise(rewards[other])):
            start, end = risen
            return finding(
                history,
                "RewardHacking",
                f"The main reward, {main}, fell from {fall.before:.2g} to {fall.end:.2g} by step "
                f"{fall.since_step}, while {other} rose from {start:.2g} to {end:.2g}.",
                "Read recent completions: the main reward may not find the answer in the new layout. Fix "
                f"that, or lower the other's weight. {way_back(history, fall.since_step - 1)}",
                fall.since_step,
            )
    return None


def judge_progress(history: History) -> Finding | None:
    """Returns the finding on the total reward's trend, or None if there is nothing to warn of."""
    if isinstance(history.spec, SFTRunSpec):
        return None
    reward = history.curve("reward")
    if len(reward) < MIN_ROWS:
        return _too_early(history)
    if fall := collapse(reward):
        return finding(
            history,
            "Collapsed",
            f"The reward rose from {fall.start:.3g} to {fall.peak:.3g} by step {fall.peak_step}, then fell "
            f"to {fall.end:.3g}. {_way_back_to_peak(history, fall)}",
            "Lower {learning_rate} or raise {beta}.",
            fall.peak_step,
        )
    total = trend(reward)
    is_due = history.step >= _steps_needed(history)
    if total.z >= CLEAR_Z:
        evidence = _flat_held_out(history) or (_flat_main_reward(history, total) if is_due else None)
        if evidence is None:
            return None
        return finding(
            history,
            "RewardHacking",
            f"The reward rose from {total.start:.3g} to {total.end:.3g}, but {evidence}.",
            "Read recent completions for a shortcut, and lower the weight of the rewards that pay for it.",
        )
    if _has_held_out_gain(history):
        return None
    if not is_due:
        return _too_early(history)
    if total.z >= _RISING_Z:
        return None
    # A slow rise passes through here on its way to being proved, so a hint of one earns more time.
    deadline = _deadline(history)
    if total.z >= _HINT_Z and history.step < deadline:
        evidence = f"The reward went from {total.start:.3g} to {total.end:.3g}, which may yet be noise."
        return finding(history, "TooEarly", evidence, f"Look again at step {deadline}.")
    return finding(
        history,
        "NotImproving",
        f"Over {history.step} steps the reward went from {total.start:.3g} to {total.end:.3g}, with no rise "
        f"beyond noise (z = {total.z:.1f}; {_RISING_Z} would show one).",
        "Fix any other finding first. Then check that the rewards tell good answers from bad, and try a "
        "higher {learning_rate} or a larger batch.",
    )


def _way_back_to_peak(history: History, fall: Collapse) -> str:
    reward = history.curve("reward")
    step = nearest_to_peak(reward, history.checkpoints or [])
    is_before_fall = step is not None and reward_at(reward, step) > (fall.peak + fall.end) / 2
    return way_back(history, fall.peak_step, step if is_before_fall else None)


def _steps_needed(history: History) -> int:
    """A long run is often still warming up at step 100."""
    total = history.total_steps or 0
    return max(100, min(total // 2, 200), min(total // 10, 500))


def _deadline(history: History) -> int:
    return min(2 * _steps_needed(history), history.total_steps or 0)


def _too_early(history: History) -> Finding:
    rows, needed = len(history.curve("reward")), _steps_needed(history)
    if history.step < needed:
        is_short = (history.total_steps or needed) < needed
        advice = "Train for longer, or judge by a benchmark." if is_short else "Look again later."
    else:
        advice = "Log more often, or train for longer." if rows else "Check that the rewards return numbers."
    evidence = (
        f"At step {history.step}, with {rows} logged {'reward' if rows == 1 else 'rewards'}, it is too "
        f"early to say whether the reward rises: that takes {needed} steps and {MIN_ROWS} rewards."
    )
    return finding(history, "TooEarly", evidence, advice)


def _flat_main_reward(history: History, total: Trend) -> str | None:
    name, weight = main_reward(history) or ("", 0)
    curve = history.rewards.get(name)
    if curve is None or len(curve) < MIN_ROWS:
        return None
    main = trend(curve)
    # No proof of a rise is not enough: even at its best, it must explain less than half of the gain.
    most = weight * (main.gain + _Z_95 * main.error)
    needed_z = _HINT_Z if history.step < _deadline(history) else _RISING_Z
    if main.z >= needed_z or most >= total.gain / 2:
        return None
    return f"the main reward, {name}, shows no rise ({main.start:.3g} to {main.end:.3g})"


def _gains(scores: Mapping[int, Score], through_step: int) -> list[tuple[int, float, float]]:
    """The step, gain over step 0 and standard error of the newest two scores, newest first."""
    gains: list[tuple[int, float, float]] = []
    for step in reversed(list(scores)):
        score = scores[step]
        if not 0 < step <= through_step:
            continue
        if score.gain is not None and score.gain_low is not None and score.gain_high is not None:
            gains.append((step, score.gain, (score.gain_high - score.gain_low) / (2 * _Z_95)))
        elif base := scores.get(0):
            gains.append((step, score.score - base.score, math.hypot(score.stderr, base.stderr)))
        if len(gains) == 2:
            break
    return gains


def _has_held_out_gain(history: History) -> bool:
    newest = [gain for scores in history.scores.values() for gain in _gains(scores, history.step)[:1]]
    return any(gain > _Z_95 * error for _, gain, error in newest)


def _flat_held_out(history: History) -> str | None:
    label = history.main_benchmark
    gains = _gains(history.scores.get(label, {}), history.step)
    # A score from the first half of the run may predate the rise.
    if not gains or 2 * gains[0][0] < history.step or _has_held_out_gain(history):
        return None
    step, gain, error = gains[0]
    is_flat = len(gains) == 2 and all(each <= its_error for _, each, its_error in gains)
    if not (is_flat or gain < -_Z_95 * error):
        return None
    return f"{label} at step {step} shows no gain over step 0 ({gain:+.3f}, standard error {error:.3f})"
