"""Plays a round: a group of episodes for each of some tasks, spread over the ranks."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import penalized
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.rollout import Engine, seed_of
from grpo_trainer.episodes.pool import Pool
from grpo_trainer.orchestrator.source import Assignment, Play, Shown, Source
from grpo_trainer.orchestrator.task_order import Task
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.stopping import Abandoned, StopAgreed, Stopper


@dataclass(frozen=True)
class Member:
    """An episode of a group. Every rank has its outline, and only the rank that played it has the rest."""

    outline: Episode
    whole: Episode | None = None
    shown: Shown | None = None


@dataclass(frozen=True)
class PlayedGroup:
    task: Task
    members: Sequence[Member]

    @property
    def outlines(self) -> list[Episode]:
        return [member.outline for member in self.members]


@dataclass(frozen=True)
class PlayedRound:
    groups: Sequence[PlayedGroup]
    counts: Counter[str]
    """Of mishaps in grading."""
    logged: Sequence[tuple[str, float]]
    """Metrics from users' rewards."""
    sampling_seconds: float


@dataclass(frozen=True)
class _Sampled:
    """Of each source."""

    plays: Sequence[Play]
    episodes: Sequence[Sequence[Episode]]
    seconds: float


@dataclass(frozen=True)
class Round:
    tasks: Sequence[Task]
    places: Sequence[Sequence[int]]
    """For each source, the positions among the round's episodes of those that this rank plays."""
    sample: Callable[[], _Sampled]
    """Does the sampling, or waits for it."""
    ran_ahead: bool


@dataclass
class Rounds:
    """Every rank makes each call."""

    spec: GRPORunSpec
    sources: Sequence[Source]
    engine: Engine
    ranks: Ranks
    reporter: Reporter
    stopper: Stopper
    _synced_version: int | None = None

    def start(self, tasks: Sequence[Task], batch: int, round_: int, version: int, *, ahead: bool) -> Round:
        """Gives the sampler the weights of `version`. A round that runs `ahead` samples in the background."""
        if version != self._synced_version:
            with self.reporter.doing("syncing"):
                self.engine.sync(version)
            self._synced_version = version
        size, rank = self.spec.algorithm.generations, self.ranks.rank
        start, end = (len(tasks) * size * edge // self.ranks.size for edge in (rank, rank + 1))
        places = [
            [place for place in range(start, end) if tasks[place // size].source == source]
            for source in range(len(self.sources))
        ]

        def assignment(place: int) -> Assignment:
            seed, group = seed_of(self.spec.training.seed, batch, round_, place), place // size
            return Assignment(tasks[group].index, round_ * len(tasks) + group, seed)

        sample = partial(self._sample, [list(map(assignment, own)) for own in places], version)
        return Round(tasks, places, in_background("sample", sample).result if ahead else sample, ahead)

    def _sample(self, assignments: Sequence[Sequence[Assignment]], version: int) -> _Sampled:
        """With a sidecar it makes no collective call."""
        settings, started = self.spec.episodes, time.monotonic()
        with_entropy = bool(settings.filter and settings.filter.by.startswith("Entropy"))
        pool = Pool(settings, with_entropy, lambda _: self.stopper.check(), self.reporter.waiting)
        with self.engine.sampler(version) as sampler:
            plays = [
                source.start(own, sampler) for source, own in zip(self.sources, assignments, strict=True)
            ]
            played = iter(pool.play([order for play in plays for order in play.orders], sampler, version))
            while not all(play.is_sampled() for play in plays):
                sampler.pump()
        episodes = [[next(played) for _ in play.orders] for play in plays]
        return _Sampled(plays, episodes, time.monotonic() - started)

    def finish(self, round_: Round, trainer_state: Any, *, may_stop: bool) -> PlayedRound:
        """Raises StopAgreed if it `may_stop` and any rank has been asked to."""
        with self.reporter.doing("generating"):
            self.stopper.may_abandon = may_stop and not self.engine.is_in_lockstep
            with contextlib.suppress(Abandoned):  # only for a stop, which follows
                sampled = round_.sample()
            self.stopper.may_abandon = False
            self.stop_if_asked(may_stop=may_stop)
        own: dict[int, Member] = {}
        counts, logged = Counter[str](), list[tuple[str, float]]()
        with self.reporter.doing("grading"):
            for play, episodes, places in zip(sampled.plays, sampled.episodes, round_.places, strict=True):
                graded = play.grade(episodes, trainer_state)
                counts.update(graded.counts)
                logged += graded.logged
                for place, episode, shown in zip(places, graded.episodes, graded.shown, strict=True):
                    own[place] = Member(episode.outline(), episode, shown)
            outlines = penalized(self.ranks.gather([own[place].outline for place in sorted(own)]))
        self.stop_if_asked(may_stop=may_stop)
        members = [_settled(outline, own.get(place)) for place, outline in enumerate(outlines)]
        size = self.spec.algorithm.generations
        groups = [
            PlayedGroup(task, members[at * size : (at + 1) * size]) for at, task in enumerate(round_.tasks)
        ]
        return PlayedRound(groups, counts, logged, sampled.seconds)

    def stop_if_asked(self, *, may_stop: bool) -> None:
        """Also where ranks wait for each other, with no time-out."""
        if self.stopper.is_agreed() and may_stop:
            raise StopAgreed


def _settled(outline: Episode, own: Member | None) -> Member:
    """A trajectory with a flaw gets its reward only once its whole group is known."""
    if own is None or own.whole is None or own.shown is None:
        return Member(outline)
    pairs = zip(own.whole.trajectories, outline.trajectories, strict=True)
    trajectories = [replace(whole, reward=judged.reward, flaw=judged.flaw) for whole, judged in pairs]
    shown = (
        replace(own.shown, rewards={"episode": outline.reward}) if own.shown.messages is None else own.shown
    )
    return Member(outline, replace(own.whole, trajectories=trajectories), shown)
