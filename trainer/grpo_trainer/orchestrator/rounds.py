"""Supplies batches in lockstep. A round plays a group for each of some tasks, spread over the ranks."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from grpo_trainer.core.advantages import penalized
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import needs_entropy
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.episodes.pool import Pool
from grpo_trainer.orchestrator.refill import Refill
from grpo_trainer.orchestrator.source import Assignment, Play, Shown
from grpo_trainer.orchestrator.supply import Member, PlayedGroup, Supplied, Supply, remember, stop_if_asked
from grpo_trainer.orchestrator.task_order import Task
from grpo_trainer.runtime.stopping import Abandoned


@dataclass(frozen=True)
class _Round:
    tasks: Sequence[Task]
    batch: int
    number: int
    """Dynamic sampling plays further rounds after round 0."""


@dataclass(frozen=True)
class _PlayedRound:
    groups: Sequence[PlayedGroup]
    counts: Counter[str]
    logged: Sequence[tuple[str, float]]


class Rounds(Supply):
    """Plays each batch when it is asked for."""

    def take(self, batch: int, trainer_state: Any, *, may_stop: bool) -> Supplied:
        before, tasks = self.order.bookmark(), self.order.draw(batch)
        rounds = [self.finish(_Round(tasks, batch, 0), trainer_state, may_stop=may_stop)]
        used, metrics = list(rounds[0].groups), {}
        if dynamic := self.spec.algorithm.dynamic_sampling:
            refill = Refill(*self._verdicts(used))
            while refill.has_gaps and refill.rounds < dynamic.max_rounds:
                further = _Round(self.order.spares(tasks, batch, len(rounds)), batch, len(rounds))
                rounds.append(self.finish(further, trainer_state, may_stop=may_stop))
                for spare, gap in refill.fill(*self._verdicts(rounds[-1].groups)).items():
                    used[gap] = rounds[-1].groups[spare]
            metrics = refill.metrics
        counts = Counter[str]()
        for each in rounds:
            counts.update(each.counts)
        sampled = [group for each in rounds for group in each.groups]
        logged = [pair for each in rounds for pair in each.logged]
        return Supplied(sampled, used, counts, logged, metrics, before, self.order.bookmark())

    def close(self) -> None:
        """Nothing is played between batches."""

    def _verdicts(self, groups: Sequence[PlayedGroup]) -> tuple[list[int], list[bool]]:
        """The source of each group, and whether the group teaches nothing."""
        verdicts = [self.sources[group.task.source].is_useless(group.outlines) for group in groups]
        remember(self.order, zip(groups, verdicts, strict=True))
        return [group.task.source for group in groups], verdicts

    def finish(self, round_: _Round, trainer_state: Any, *, may_stop: bool) -> _PlayedRound:
        """Plays and grades a round. Raises StopAgreed if it `may_stop` and any rank has been asked to."""
        places, size = self._own_places(round_.tasks), self.spec.algorithm.generations
        assignments = [[self._assignment(round_, place) for place in own] for own in places]
        with self.reporter.doing("generating"):
            self.stopper.may_abandon = may_stop and not self.engine.is_in_lockstep
            with contextlib.suppress(Abandoned):  # only for a stop, which follows
                sampled = self._sample(assignments, trainer_state.global_step)
            self.stopper.may_abandon = False
            stop_if_asked(self.stopper, may_stop=may_stop)
        own: dict[int, tuple[Episode, Shown]] = {}
        counts, logged = Counter[str](), list[tuple[str, float]]()
        with self.reporter.doing("grading"):
            for (play, episodes), own_places in zip(sampled, places, strict=True):
                graded = play.grade(episodes, trainer_state)
                counts.update(graded.counts)
                logged += graded.logged
                for place, episode, shown in zip(own_places, graded.episodes, graded.shown, strict=True):
                    own[place] = episode, shown
            outlines = penalized(self.ranks.gather([own[place][0].outline() for place in sorted(own)]))
        stop_if_asked(self.stopper, may_stop=may_stop)
        members = [
            Member.settled(outline, *own[place]) if place in own else Member(outline)
            for place, outline in enumerate(outlines)
        ]
        groups = [
            PlayedGroup(task, members[at * size : (at + 1) * size]) for at, task in enumerate(round_.tasks)
        ]
        return _PlayedRound(groups, counts, logged)

    def _own_places(self, tasks: Sequence[Task]) -> list[list[int]]:
        """For each source, the positions among the round's episodes of those that this rank plays."""
        size, rank = self.spec.algorithm.generations, self.ranks.rank
        start, end = (len(tasks) * size * edge // self.ranks.size for edge in (rank, rank + 1))
        return [
            [place for place in range(start, end) if tasks[place // size].source == source]
            for source in range(len(self.sources))
        ]

    def _assignment(self, round_: _Round, place: int) -> Assignment:
        seed = seed_of(self.spec.training.seed, round_.batch, round_.number, place)
        group = place // self.spec.algorithm.generations
        return Assignment(round_.tasks[group].index, round_.number * len(round_.tasks) + group, seed)

    def _sample(
        self, assignments: Sequence[Sequence[Assignment]], version: int
    ) -> list[tuple[Play, list[Episode]]]:
        """Returns each source's play, with an episode for each of its orders."""
        settings = self.spec.episodes
        pool = Pool(settings, needs_entropy(settings), lambda _: self.stopper.check(), self.reporter.waiting)
        with self.engine.sampler(version) as sampler:
            plays = [
                source.start(own, sampler) for source, own in zip(self.sources, assignments, strict=True)
            ]
            played = iter(pool.play([order for play in plays for order in play.orders], sampler, version))
            for play in plays:
                while not play.answered.done():
                    sampler.pump()
                    self.stopper.check()  # with no server left, no token would bring a stop to light
                play.answered.result()
        return [(play, [next(played) for _ in play.orders]) for play in plays]
