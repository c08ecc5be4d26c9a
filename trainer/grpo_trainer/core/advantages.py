"""The advantages of episodes, as verl defines them, for whole trajectories or turn by turn."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean, stdev

from grpo_api.episodes import Advantages
from grpo_trainer.core.episode import Episode, Trajectory

_EPSILON = 1e-6
_LOWEST, _HIGHEST = -1, 3

Credit = list[list[float]]
"""For each rewarded trajectory of an episode, the advantage of each step."""


def penalized(episodes: Sequence[Episode]) -> list[Episode]:
    """Gives each trajectory with a flaw the worst reward of its role in its group, and at best 0.

    As in TRL, None for a whole group means that the rewards do not apply to its task.
    """
    worst: dict[tuple[int, str], float] = {}
    applies: set[tuple[int, str, str]] = set()
    for episode in episodes:
        for each in episode.rewarded:
            key = episode.group, each.role
            worst[key] = min(worst.get(key, 0.0), each.reward or 0.0)
            applies |= {(*key, label) for label, has_value in each.valued.items() if has_value}

    def settled(trajectory: Trajectory, group: int) -> Trajectory:
        key = group, trajectory.role
        if trajectory.flaw:
            return replace(trajectory, reward=worst.get(key))
        lacks = any(
            (*key, label) in applies for label, has_value in trajectory.valued.items() if not has_value
        )
        if lacks and trajectory.reward is not None:
            return replace(trajectory, reward=worst.get(key), flaw="no_value")
        return trajectory

    return [replace(e, trajectories=[settled(each, e.group) for each in e.trajectories]) for e in episodes]


def normalized(rewards: Sequence[float], method: str) -> list[float]:
    """A step that only one trajectory reaches keeps its return, since the others earn nothing more."""
    if method == "Identity" or len(rewards) == 1:
        return list(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    if spread <= _EPSILON:  # what is left is rounding
        return [0.0] * len(rewards)
    if method == "Mean":
        return [reward - mean for reward in rewards]
    scaled = [(reward - mean) / (spread + _EPSILON) for reward in rewards]
    return [min(max(value, _LOWEST), _HIGHEST) for value in scaled] if method == "AsymClip" else scaled


def returns(trajectory: Trajectory, settings: Advantages) -> list[float]:
    """For each step. A reward for the whole goes to every step, or with a discount to the last."""
    raw, whole = (
        [step.reward for step in trajectory.steps if step.reward is not None],
        trajectory.reward or 0.0,
    )
    raw = raw or [0.0 if settings.discount else whole] * (len(trajectory.steps) - 1) + [whole]
    shaped = [now + settings.bonus * (now - before) for now, before in zip(raw, [raw[0], *raw], strict=False)]
    return list(accumulate(reversed(shaped), lambda later, now: now + settings.discount * later))[::-1]


def _compare(rivals: Sequence[tuple[list[float], bool]], method: str) -> None:
    """Turns returns into advantages, in place. Each trajectory comes with whether it has a flaw."""
    is_alone = len(rivals) == 1 and method != "Identity"
    for step in range(max(len(own) for own, _ in rivals)):
        reaching = [(own, has_flaw) for own, has_flaw in rivals if step < len(own)]
        worst = min(0.0, *(own[step] for own, _ in reaching))
        values = normalized([worst if has_flaw else own[step] for own, has_flaw in reaching], method)
        for (own, _), value in zip(reaching, values, strict=True):
            own[step] = 0.0 if is_alone else value


def credit(episodes: Sequence[Episode], settings: Advantages) -> list[Credit]:
    """For each episode."""
    is_per_step = settings.credit == "PerStep"
    result = [
        [returns(each, settings) if is_per_step else [each.reward or 0.0] for each in episode.rewarded]
        for episode in episodes
    ]
    compared: defaultdict[Hashable, list[tuple[list[float], bool]]] = defaultdict(list)
    for episode, values in zip(episodes, result, strict=True):
        scope = {"Group": episode.group, "Tag": episode.tag, "Batch": None}[settings.over]
        for trajectory, own in zip(episode.rewarded, values, strict=True):
            compared[scope, trajectory.role].append((own, trajectory.flaw is not None))
    for rivals in compared.values():
        _compare(rivals, settings.method)
    if is_per_step:
        return result
    return [
        [
            [value / (len(each.steps) if settings.divide_by_steps else 1)] * len(each.steps)
            for each, (value,) in zip(episode.rewarded, values, strict=True)
        ]
        for episode, values in zip(episodes, result, strict=True)
    ]
