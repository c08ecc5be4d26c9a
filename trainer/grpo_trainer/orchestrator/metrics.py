"""Joins the metrics of a batch's groups and sources."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from grpo_trainer.orchestrator.supply import PlayedGroup, Supplied


def of_grading(supplied: Supplied) -> dict[str, float]:
    """The counts of mishaps, and the mean of each metric that users' rewards have logged."""
    logged = defaultdict(list)
    for name, value in supplied.logged:
        logged[name].append(value)
    means = {name: sum(values) / len(values) for name, values in logged.items()}
    return {f"grading/{name}": float(count) for name, count in supplied.counts.items()} | means


def of_staleness(groups: Sequence[PlayedGroup], version: int) -> dict[str, float]:
    """By how many steps the weights that sampled the groups' tokens are behind `version`."""
    tokens = Counter[int]()
    for turn in (turn for group in groups for episode in group.outlines for turn in episode.steps):
        for sampled_by, count in turn.tokens_by_version():
            tokens[version - sampled_by] += count
    return {
        "sampling/staleness": max(tokens, default=0),
        "sampling/mean_staleness": fmean(list(tokens), list(tokens.values())) if tokens else 0.0,
    }


def _over_sources(name: str, values: Sequence[tuple[float, int]]) -> float:
    known = [(value, episodes) for value, episodes in values if not math.isnan(value)]
    if not known:
        return math.nan
    numbers, weights = zip(*known, strict=True)
    if name.startswith("grading/"):
        return float(sum(numbers))
    if name.startswith(("completions/min_", "completions/max_")):
        return float(min(numbers) if "/min_" in name else max(numbers))
    return fmean(numbers, weights)


def of_sources(sources: Mapping[str, tuple[Mapping[str, float], int]]) -> dict[str, float]:
    """Takes, by name, each source's metrics and its number of episodes. A mixture's keep their own too."""
    if "" in sources:
        return dict(sources[""][0])
    joined: dict[str, float] = {}
    by_name, total = defaultdict(list), sum(episodes for _, episodes in sources.values())
    for source, (metrics, episodes) in sources.items():
        joined[f"sources/{source}/share"] = episodes / total
        for name, value in metrics.items():
            joined[f"sources/{source}/{name}"] = value
            by_name[name].append((value, episodes))
    return {name: _over_sources(name, values) for name, values in by_name.items()} | joined
