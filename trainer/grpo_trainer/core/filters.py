"""Which groups of episodes are trained on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pstdev

from grpo_api.episodes import Episodes, GroupFilter
from grpo_api.training import DynamicSampling
from grpo_trainer.core.episode import Episode

Group = Sequence[Episode]


def grouped(episodes: Sequence[Episode]) -> list[Group]:
    groups = defaultdict(list)
    for episode in episodes:
        groups[episode.group].append(episode)
    return list(groups.values())


def has_unequal_rewards(group: Group) -> bool:
    """Within some role."""
    seen = {(each.role, round(each.reward or 0, 6)) for episode in group for each in episode.rewarded}
    return len(seen) > len({role for role, _ in seen})


def successes(group: Group) -> set[bool]:
    return {episode.is_success for episode in group if episode.reward is not None}


def is_useless(group: Group, settings: DynamicSampling) -> bool:
    return len(successes(group)) < 2 if settings.needs == "MixedSuccess" else not has_unequal_rewards(group)


def needs_entropy(settings: Episodes) -> bool:
    return bool(settings.filter and settings.filter.by.startswith("Entropy"))


def _rank(group: Group, by: str) -> float | None:
    judged = (episode for episode in group if episode.reward is not None)
    found = (episode.reward if by.startswith("Reward") else episode.entropy for episode in judged)
    values = [value for value in found if value is not None]
    return (pstdev(values) if by.endswith("Std") else fmean(values)) if values else None


def filtered(groups: Sequence[Group], settings: GroupFilter) -> set[int]:
    """The groups that stay. Among equals, the earlier."""
    sign = -1 if settings.keep == "Largest" else 1
    ranks = ((_rank(group, settings.by), group[0].group) for group in groups)
    ranked = sorted((sign * rank, number) for rank, number in ranks if rank is not None)
    return {number for _, number in ranked[: max(1, math.floor(settings.share * len(groups) + 1e-9))]}


def are_trained_on(episodes: Sequence[Episode], settings: Episodes) -> list[bool]:
    """For each episode. Advantages come first, so one that is left out has still counted in its group."""
    kept = filtered(grouped(episodes), settings.filter) if settings.filter else None
    return [
        each.ending not in settings.mask_endings and (kept is None or each.group in kept) for each in episodes
    ]
