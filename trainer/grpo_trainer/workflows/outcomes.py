"""Checks what a workflow returned, and turns it into rewards and a verdict."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, get_args

from grpo_api.episodes import RewardedEnding
from grpo_trainer.core.episode import Blame, Trajectory, Verdict
from grpo_trainer.episodes.metrics import OWN_NAMES
from grpo_trainer.workflows import Outcome
from grpo_trainer.workflows.tasks import LiveCaller, LiveTask

MAX_METRICS = 64


def _number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := math.fsum([value])):
            return number
    raise ValueError(f"the workflow returned {value!r:.60} where a finite number belongs")


def _assign_reward(trajectory: Trajectory, value: Any) -> None:
    if value is None:
        return
    if trajectory.flaw == "no_value" or isinstance(value, list | tuple):
        trajectory.flaw = None  # the workflow has said what that reply is worth
    if not isinstance(value, list | tuple):
        trajectory.reward = _number(value)
        return
    if len(value) != len(trajectory.steps):
        raise ValueError(
            f"the workflow returned {len(value)} rewards for the {len(trajectory.steps)} turns of a "
            f"{trajectory.role}; give one for each turn, or one number"
        )
    for turn, each in zip(trajectory.steps, value, strict=True):
        turn.reward = _number(each)
    trajectory.reward = math.fsum(map(_number, value))


def verdict_of(result: Any, task: LiveTask, success_reward: float) -> Verdict:
    """Reads what the workflow returned, and puts the rewards into the trajectories."""
    blame: Blame = "task" if task.is_row_ungradable else "model"
    if result is None:
        return Verdict("Done", error="The workflow returned None in place of a reward.", blame=blame)
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    if isinstance(outcome.rewards, Mapping):
        for caller, value in outcome.rewards.items():
            if not isinstance(caller, LiveCaller):
                raise TypeError(
                    f"rewards are keyed by the task or a task.trajectory(role), not by {caller!r:.60}"
                )
            _assign_reward(caller.conversation.trajectory, value)
    else:
        for conversation in task.conversations:
            _assign_reward(conversation.trajectory, outcome.rewards)
    trajectories = [conversation.trajectory for conversation in task.conversations]
    rewarded = [t for t in trajectories if t.steps and t.reward is not None]
    if not rewarded:
        error = "The workflow rewarded no trajectory that had called the model."
        return Verdict("Done", error=error, blame=blame)
    if outcome.ending not in (None, *(endings := get_args(RewardedEnding))):
        raise ValueError(f"the ending of an Outcome is one of {', '.join(endings)}")
    if len(outcome.metrics) > MAX_METRICS:
        raise ValueError(f"an Outcome can have {MAX_METRICS} metrics")
    if taken := min(OWN_NAMES.intersection(outcome.metrics), default=None):
        raise ValueError(f"the metric {taken} is reported for every episode; give yours another name")
    is_cut = any(turn.is_cut for trajectory in rewarded for turn in trajectory.steps)
    last = [t for t in trajectories if t.flaw or t in rewarded][-1]
    has_earned_it = not last.flaw and (last.reward or 0) >= success_reward
    metrics = {str(name)[:64]: _number(value) for name, value in outcome.metrics.items()}
    return Verdict(
        outcome.ending or ("ReplyTooLong" if is_cut else "Done"),
        has_earned_it if outcome.is_success is None else bool(outcome.is_success),
        task.metrics | metrics | task.reward_values,
    )
