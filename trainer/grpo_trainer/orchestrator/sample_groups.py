"""Chooses the groups of a batch that are kept as samples, from outlines, so that all ranks choose alike."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from grpo_api.base import Json
from grpo_trainer.core.advantages import Credit
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.numbers import is_finite
from grpo_trainer.core.spacing import evenly_spaced

_GROUPS, _GROUPS_OF_A_MIXED_SOURCE = 2, 1
_MAX_EPISODES = 8


@dataclass(frozen=True)
class Chosen:
    position: int
    """Among the batch's episodes."""
    facts: Json
    """What its row of samples.jsonl has besides texts and rewards."""
    rewards: dict[str, float]
    """The value of each reward function, and of each role where there are several."""


def choose(
    groups: Sequence[Sequence[Episode]], sources: Sequence[str], credits: Sequence[Credit | None]
) -> list[Chosen]:
    """Returns the episodes to keep, in the batch's order.

    `sources` has a name for each group, which is empty outside a mixture. `credits` are by episode.
    """
    starts = [0, *accumulate(map(len, groups))]
    chosen = []
    for number in sorted(_telling_groups(groups, sources)):
        named = {"source": sources[number]} if sources[number] else {}
        place = {**named, "group": number, "groupSize": len(groups[number])}
        for at in _kept_members(groups[number]):
            position, episode = starts[number] + at, groups[number][at]
            chosen.append(Chosen(position, place | _outcome(episode, credits[position]), _rewards(episode)))
    return chosen


def _telling_groups(groups: Sequence[Sequence[Episode]], sources: Sequence[str]) -> Iterator[int]:
    """The first of each source whose rewards differ. Those with the widest spread would not be typical."""
    rewards = [{episode.reward for episode in group} - {None} for group in groups]
    for source in dict.fromkeys(sources):
        judged = [number for number, name in enumerate(sources) if name == source and rewards[number]]
        judged.sort(key=lambda number: len(rewards[number]) == 1)
        yield from judged[: _GROUPS_OF_A_MIXED_SOURCE if source else _GROUPS]


def _kept_members(group: Sequence[Episode]) -> list[int]:
    """All, or of a large group the best, the worst and others evenly between."""
    rewards = {at: episode.reward for at, episode in enumerate(group) if episode.reward is not None}
    ranked = evenly_spaced(sorted(rewards, key=rewards.__getitem__), _MAX_EPISODES)
    unjudged = [at for at in range(len(group)) if at not in rewards]
    return sorted([*ranked, *unjudged][:_MAX_EPISODES])


def _rewards(episode: Episode) -> dict[str, float]:
    by_role = {each.role: each.reward for each in episode.rewarded if each.reward is not None}
    own = {name: value for name, value in episode.metrics.items() if name.startswith("rewards/")}
    by_label = {name.removeprefix("rewards/"): value for name, value in own.items()}
    return (by_role if len(by_role) > 1 else {}) | by_label


def _outcome(episode: Episode, credit: Credit | None) -> Json:
    turns = episode.steps
    facts: Json = {
        "total": episode.reward if is_finite(episode.reward) else None,
        "tokens": sum(len(turn.completion_ids) for turn in turns),
        "turns": len(turns),
        "cutOff": any(turn.is_cut for turn in turns),
        "ending": episode.ending,
    }
    advantages = {value for trajectory in credit or () for value in trajectory if is_finite(value)}
    if len(advantages) == 1:
        facts["advantage"] = min(advantages)
    elif advantages:  # its turns or roles have different ones
        facts["advantageRange"] = [min(advantages), max(advantages)]
    return facts
