"""Figures about episodes, for training and for benchmarks."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import get_args

from pydantic.alias_generators import to_snake

from grpo_api.episodes import Ending
from grpo_trainer.core.advantages import Credit
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import grouped, successes

OWN_NAMES = frozenset({"success", "any_success", "steps", "tokens", "reward", "entropy", "sequences"})
"""No metric of an episode may have one of these."""


def _tokens(episode: Episode) -> int:
    return sum(len(step.completion_ids) for step in episode.steps)


def _of_one(episode: Episode) -> Iterator[tuple[str, float]]:
    yield from {
        "success": episode.is_success,
        "steps": len(episode.steps),
        "tokens": _tokens(episode),
    }.items()
    yield from episode.metrics.items()
    for name, value in {"reward": episode.reward, "entropy": episode.entropy}.items():
        if value is not None:
            yield name, value


def means(episodes: Sequence[Episode]) -> dict[str, float]:
    """Over those that were judged, and for each tag if there are several."""
    judged = [episode for episode in episodes if episode.is_judged]
    tags = sorted({episode.tag for episode in episodes})
    parts = {"": judged} | {f"{tag}/": [e for e in judged if e.tag == tag] for tag in tags if len(tags) > 1}
    values = defaultdict(list)
    for prefix, some in parts.items():
        for episode in some:
            for name, value in _of_one(episode):
                values[prefix + name].append(value)
        for group in grouped(some):
            values[f"{prefix}any_success"].append(any(episode.is_success for episode in group))
    return {name: fmean(each) for name, each in values.items()}


def of_batch(
    sampled: Sequence[Episode], used: Sequence[Episode], credits: Sequence[Credit]
) -> dict[str, float]:
    """Under TRL's names where it has one. Dynamic sampling chooses the `used` from the `sampled`."""
    figures = means(sampled)
    found = {f"episodes/{name}": value for name, value in figures.items() if "rewards/" not in name}
    found |= {f"{name}/mean": value for name, value in figures.items() if name.startswith("rewards/")}
    by_role = defaultdict(list)
    for trajectory in (each for episode in sampled for each in episode.rewarded):
        by_role[trajectory.role].append(trajectory.reward or 0)
    if len(by_role) > 1:
        found |= {f"rewards/{role}/mean": fmean(rewards) for role, rewards in by_role.items()}
    if rewards := [episode.reward for episode in sampled if episode.reward is not None]:
        found |= {"reward": found.pop("episodes/reward"), "reward_std": pstdev(rewards)}
        found["rewards/success/mean"] = found["episodes/success"]
    if steps := [step for episode in sampled for step in episode.steps]:
        found["completions/clipped_ratio"] = fmean(step.is_cut for step in steps)
    endings, outcomes = Counter(e.ending for e in sampled), [successes(group) for group in grouped(sampled)]
    # Compared over a batch or step by step, a group with equal rewards can still teach.
    teaching = {e.group for e, values in zip(used, credits, strict=True) if any(map(any, values))}
    return found | {
        **{f"endings/{to_snake(ending)}": endings[ending] / len(sampled) for ending in get_args(Ending)},
        "groups/all_succeed": fmean(each == {True} for each in outcomes),
        "groups/none_succeeds": fmean(each == {False} for each in outcomes),
        "completions/mean_length": fmean(map(_tokens, sampled)),
        "frac_reward_zero_std": 1 - len(teaching) / len(grouped(used)),
        "grading/failed_episodes": endings["Error"],
        "grading/timed_out_episodes": endings["TimedOut"],
        "grading/episode_outages": sum(episode.blame == "service" for episode in sampled),
        "grading/retries": sum(episode.tries - 1 for episode in sampled),
    }
