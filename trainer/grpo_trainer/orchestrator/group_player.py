"""Plays and grades one rank's whole groups in the background, for as long as the run trains."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import penalized
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import needs_entropy
from grpo_trainer.core.rollout import Engine, Sampler
from grpo_trainer.episodes.pool import OpenPool, Pool
from grpo_trainer.orchestrator.source import Assignment, Graded, Play, Source
from grpo_trainer.orchestrator.supply import Member
from grpo_trainer.runtime.background import in_background

T = TypeVar("T")

_CLOSING_SECONDS = 10


@dataclass(frozen=True)
class Launch:
    """A group for this rank to play."""

    serial: int
    source: int
    assignments: Sequence[Assignment]
    policy_version: int


@dataclass(frozen=True)
class Finished:
    """A group that has been played and graded."""

    serial: int
    members: Sequence[Member]
    counts: dict[str, float]
    logged: Sequence[tuple[str, float]]


@dataclass
class _Playing:
    launch: Launch
    play: Play
    episodes: dict[int, Episode] = field(default_factory=dict)
    """By the position of their order."""


def _drained(waiting: queue.SimpleQueue[T]) -> Iterator[T]:
    with contextlib.suppress(queue.Empty):
        while True:
            yield waiting.get_nowait()


class GroupPlayer:
    """One thread keeps the sampler and the pool of episodes going, and one for each source grades.

    None of them makes a collective call. The methods are for the main thread.
    """

    def __init__(
        self,
        spec: GRPORunSpec,
        sources: Sequence[Source],
        engine: Engine,
        trainer_state: Any,
        *,
        groups_per_batch: int,
        on_wait: Callable[[str | None], None],
    ) -> None:
        """`groups_per_batch` is this rank's share. The engine must have been given weights."""
        self._spec, self._sources, self._engine, self._state = spec, sources, engine, trainer_state
        self._groups_per_batch = groups_per_batch
        self._pool = Pool(spec.episodes, needs_entropy(spec.episodes), on_wait=on_wait)
        self._launches, self._finished = queue.SimpleQueue[Launch](), queue.SimpleQueue[Finished]()
        self._answered = queue.SimpleQueue[_Playing]()
        self._to_grade = [queue.SimpleQueue[_Playing | None]() for _ in sources]
        self._news, self._closing = threading.Event(), threading.Event()
        self._under_way = 0
        self.busy_seconds = 0.0
        """For how long it has had a group to sample."""
        self._threads: list[Future[None]] = [
            in_background("play", partial(self._play, trainer_state.global_step)),
            *(in_background("grade", partial(self._grade, source)) for source in range(len(sources))),
        ]
        for thread in self._threads:
            thread.add_done_callback(lambda _: self._news.set())

    def launch(self, launch: Launch) -> None:
        self._launches.put(launch)

    def wait(self, seconds: float) -> None:
        """Returns early if there is something to `collect`."""
        self._news.wait(seconds)

    def collect(self) -> list[Finished]:
        """The groups that have finished since the last call. Raises what has failed in the background."""
        self._news.clear()
        for thread in self._threads:
            if thread.done():
                thread.result()
        return list(_drained(self._finished))

    def close(self) -> None:
        """Cancels all requests and episodes. A call of a reward is left to end with its grader."""
        self._closing.set()
        for waiting in self._to_grade:
            waiting.put(None)
        wait(self._threads[:1], _CLOSING_SECONDS)

    def _play(self, policy_version: int) -> None:
        per_batch = self._groups_per_batch * self._spec.algorithm.generations
        most_episodes = per_batch * (self._spec.max_staleness + 1) if self._spec.has_episodes else 0
        with self._engine.sampler(policy_version) as sampler, self._pool.open(sampler, most_episodes) as pool:
            while not self._closing.is_set():
                started = time.monotonic()
                for launch in _drained(self._launches):
                    self._start(launch, sampler, pool)
                pool.advance()
                if self._under_way:
                    self.busy_seconds += time.monotonic() - started
                for playing in _drained(self._answered):
                    playing.play.answered.result()
                    self._under_way -= 1
                    self._to_grade[playing.launch.source].put(playing)

    def _start(self, launch: Launch, sampler: Sampler, pool: OpenPool) -> None:
        play = self._sources[launch.source].start(launch.assignments, sampler)
        playing = _Playing(launch, play)
        self._under_way += 1

        def on_episode(position: int, episode: Episode) -> None:
            playing.episodes[position] = episode
            if len(playing.episodes) == len(play.orders):
                self._answered.put(playing)

        if play.orders:
            pool.add(play.orders, launch.policy_version, on_episode)
        else:
            play.answered.add_done_callback(lambda _: self._answered.put(playing))

    def _grade(self, source: int) -> None:
        """Whatever piles up during a call goes in the next, up to the size that it has in lockstep."""
        waiting = self._to_grade[source]
        while (first := waiting.get()) and not self._closing.is_set():
            groups = [first]
            while len(groups) < self._groups_per_batch and not waiting.empty():
                if (further := waiting.get()) is None:
                    return
                groups.append(further)
            plays = [(each.play, [each.episodes[at] for at in sorted(each.episodes)]) for each in groups]
            results = self._sources[source].grade_groups(plays, self._state)
            for playing, graded in zip(groups, results, strict=True):
                self._finished.put(_finished(playing.launch.serial, graded))
            self._news.set()


def _finished(serial: int, graded: Graded) -> Finished:
    outlines = penalized([episode.outline() for episode in graded.episodes])
    members = [Member.settled(*each) for each in zip(outlines, graded.episodes, graded.shown, strict=True)]
    return Finished(serial, members, dict(graded.counts), graded.logged)
