"""An environment, or a workflow on a data set. Its advantages and filters are verl's."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from grpo_api.sources import SourceSpec
from grpo_trainer.core.advantages import credit
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import Group, are_trained_on, is_useless
from grpo_trainer.core.rollout import Sampler
from grpo_trainer.episodes import metrics
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order
from grpo_trainer.orchestrator.guards import Guard
from grpo_trainer.orchestrator.source import Assignment, Graded, Judgement, Shown
from grpo_trainer.rewards.judge.client import COSTS
from grpo_trainer.rewards.judge.reward import EVENTS
from grpo_trainer.rewards.mishaps import Tally

_COUNTED = ("reward_errors", "reward_timeouts", "bad_rows")


@dataclass(frozen=True)
class EpisodePlay:
    """Episodes ask the sampler and earn their rewards as the pool plays them."""

    orders: Sequence[Order]

    @property
    def answered(self) -> Future[None]:
        (nothing_asked := Future[None]()).set_result(None)
        return nothing_asked

    def grade(self, played: Sequence[Episode], trainer_state: Any) -> Graded:
        return Graded(played, [Shown(*each.transcript(), {"episode": each.reward}) for each in played])


class EpisodeSource:
    def __init__(
        self,
        settings: SourceSpec,
        size: int | None,
        job_of: Callable[[int], Job],
        take_tallies: Callable[[], list[Tally]] = list,
    ) -> None:
        self.settings, self._spec, self.size = settings, settings.spec, size
        self._job_of, self._take_tallies = job_of, take_tallies
        self._guard = Guard(settings)
        has_judge = any(reward.name == "judge" for reward in self._spec.rewards)
        self._counted = (*_COUNTED, *EVENTS, *COSTS) if has_judge else _COUNTED

    def start(self, assignments: Sequence[Assignment], sampler: Sampler) -> EpisodePlay:
        jobs = {task: self._job_of(task) for task in dict.fromkeys(each.task for each in assignments)}
        return EpisodePlay([Order(jobs[each.task], each.group, each.seed) for each in assignments])

    def grade_groups(
        self, groups: Sequence[tuple[EpisodePlay, Sequence[Episode]]], trainer_state: Any
    ) -> list[Graded]:
        return [play.grade(played, trainer_state) for play, played in groups]

    def is_useless(self, group: Group) -> bool:
        assert self._spec.algorithm.dynamic_sampling
        return is_useless(group, self._spec.algorithm.dynamic_sampling)

    def judge(
        self, sampled: Sequence[Episode], used: Sequence[Episode], tallies: Sequence[Tally]
    ) -> Judgement:
        self._guard.note(sampled, tallies)
        credits = credit(used, self._spec.episodes.advantages)
        found = metrics.of_batch(sampled, used, credits)
        if tallies:
            found |= {f"grading/{name}": sum(each.events[name] for each in tallies) for name in self._counted}
        verdicts = zip(credits, are_trained_on(used, self._spec.episodes), strict=True)
        return Judgement([own if is_trained else None for own, is_trained in verdicts], found)

    def take_tallies(self) -> list[Tally]:
        return self._take_tallies()
