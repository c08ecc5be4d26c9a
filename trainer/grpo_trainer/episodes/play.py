"""A task that can be played, and an episode of it while it is being played."""

import threading
import time
import zlib
from array import array
from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass, replace

from grpo_trainer.core.episode import EndState, Trajectory, Verdict
from grpo_trainer.core.rollout import Request, Rollout, Sampler, seed_of
from grpo_trainer.episodes.stopwatch import Stopwatch


@dataclass(frozen=True)
class Job:
    """A job is a task with the code that plays it. Every episode of a group plays the same job."""

    task: str
    tag: str
    play: Callable[["LiveEpisode"], Verdict]
    """Plays an episode in a thread of its own, and may block."""
    play_on_shared_loop: Callable[["LiveEpisode"], Awaitable[Verdict]] | None = None
    """Does the same without blocking. Where a job has it, `play` serves only if the loop gets blocked."""


def _has_result(future: Future[Rollout]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


def _compact(rollout: Rollout) -> Rollout:
    """Makes a copy to keep for replay. With each turn's prompt, memory would grow as the turns squared."""
    logprobs = None if rollout.logprobs is None else array("d", rollout.logprobs)
    return replace(
        rollout, prompt_ids=(), completion_ids=array("i", rollout.completion_ids), logprobs=logprobs
    )


def _restored(compact: Rollout, prompt_ids: Sequence[int]) -> Rollout:
    logprobs = None if compact.logprobs is None else list(compact.logprobs)
    return replace(
        compact, prompt_ids=prompt_ids, completion_ids=list(compact.completion_ids), logprobs=logprobs
    )


class LiveEpisode:
    """This is an episode in progress: what a job's code samples through, and records its trajectories in.

    One that repeats an `earlier` one gets that one's replies again, for the same prompts.
    """

    def __init__(
        self,
        sampler: Sampler,
        *,
        group: int,
        seed: int,
        with_entropy: bool,
        earlier: "LiveEpisode | None" = None,
    ) -> None:
        self._sampler, self._group, self._with_entropy = sampler, group, with_entropy
        self.seed, self.started, self.stopwatch = seed, time.monotonic(), Stopwatch()
        self.trajectories: list[Trajectory] = []
        self.outage: str | None = None
        """It is set if grading has met an outage, whatever the workflow then makes of it."""
        self.end_state: EndState | None = None
        self.wait_reason: str | None = None
        self.is_stopped = False
        self._places: dict[int, int] = {}
        """The position of each trajectory, by its `id`."""
        self._turns = Counter[int]()
        self._lock = threading.Lock()
        self._pending = deque[tuple[Hashable, Future[Rollout]]]()
        self._answered: list[tuple[Hashable, Rollout]] = []
        """Requests move from `_pending` to here, in order."""
        self._to_replay = earlier._replies() if earlier else {}
        self._on_stop: list[Callable[[], object]] = []

    def _replies(self) -> dict[Hashable, deque[Rollout]]:
        """Collects the replies that it got, and those of earlier tries that it did not come to."""
        replies: dict[Hashable, deque[Rollout]] = defaultdict(deque)
        with self._lock:
            late = [(key, _compact(future.result())) for key, future in self._pending if _has_result(future)]
            for key, rollout in self._answered + late:
                replies[key].append(rollout)
        for key, rollouts in self._to_replay.items():
            replies[key] += rollouts
        return replies

    @property
    def has_called_model(self) -> bool:
        return bool(self._turns)

    @property
    def has_replayed_all(self) -> bool:
        return not any(self._to_replay.values())

    @contextmanager
    def waiting(self) -> Iterator[None]:
        try:
            with self.stopwatch.paused():
                yield
        finally:
            if not self.stopwatch.is_paused:  # a wait around this one still needs a reason
                self.wait_reason = None

    def trajectory(self, role: str) -> Trajectory:
        """Starts a further trajectory."""
        trajectory = Trajectory(role)
        self._places[id(trajectory)] = len(self.trajectories)
        self.trajectories.append(trajectory)
        return trajectory

    def sample(
        self,
        trajectory: Trajectory,
        prompt_ids: Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Future[Rollout]:
        """Asks for a reply. Its seed follows from its place in its trajectory, not from which came first."""
        if self.is_stopped:
            raise CancelledError
        place = self._places[id(trajectory)]
        self._turns[place] += 1
        seed = seed_of(self.seed, zlib.crc32(trajectory.role.encode()), place, self._turns[place])
        request = Request(prompt_ids, self._group, seed, max_tokens, tuple(stop), self._with_entropy)
        key = place, hash(tuple(prompt_ids)), max_tokens, request.stop
        if known := self._to_replay.get(key):
            future = Future[Rollout]()
            future.set_result(_restored(known.popleft(), prompt_ids))
        else:
            future = self._sampler.submit(request)
        self._remember(key, future)
        if self.is_stopped:  # meanwhile
            future.cancel()
        return future

    def _remember(self, key: Hashable, future: Future[Rollout]) -> None:
        with self._lock:
            while self._pending and self._pending[0][1].done():
                earlier_key, earlier = self._pending.popleft()
                if _has_result(earlier):
                    self._answered.append((earlier_key, _compact(earlier.result())))
            self._pending.append((key, future))

    def on_stop(self, undo: Callable[[], object]) -> None:
        """Has `undo` called when the episode is stopped, or now if it has been."""
        self._on_stop.append(undo)
        if self.is_stopped:
            undo()

    def stop(self) -> None:
        """Gives up whatever it still waits for. One that has ended needs it too, as it may leave requests."""
        self.is_stopped = True
        while self._on_stop:
            self._on_stop.pop()()
        with self._lock:
            pending = list(self._pending)
        for _, future in pending:
            future.cancel()
