"""Plays episodes side by side, each at its own pace."""

import contextlib
import heapq
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from grpo_api.episodes import Episodes
from grpo_api.open_files import raise_open_file_limit
from grpo_trainer.core.episode import Episode, Verdict
from grpo_trainer.core.rollout import Sampler, seed_of
from grpo_trainer.episodes.play import Job, LiveEpisode
from grpo_trainer.episodes.results import episode_record
from grpo_trainer.episodes.shared_loop import LoopEpisode, SharedLoop
from grpo_trainer.episodes.threads import start_in_thread
from grpo_trainer.runtime.garbage_collection import rarer_full_collections

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 10
_BLOCKED_SECONDS = 10
_RECHECK_SECONDS = 0.1
_ERRORS_LOGGED = 3
_HOW_NOT_TO_BLOCK = (
    "Await slow calls, as with `await asyncio.to_thread(...)`, or set spec.workflow.concurrency to Threads."
)


@dataclass(frozen=True)
class Order:
    """An order asks for one episode of a job."""

    job: Job
    group: int
    seed: int


@dataclass(frozen=True)
class Pool:
    """A pool plays episodes, and holds them to the limits on their number, their time and their tries."""

    limits: Episodes
    with_entropy: bool = False
    on_round: Callable[[int], None] = lambda ended: None
    """It is called many times a second, with the number that have ended. What it raises ends all episodes."""
    on_wait: Callable[[str | None], None] = lambda reason: None
    """It is called with the reason while nothing asks for the model, and with None when that is over."""
    on_episode: Callable[[int, Episode], None] = lambda position, episode: None
    """`play` calls it with each episode as soon as it is final, and with the position of its order."""

    def play(self, orders: Sequence[Order], sampler: Sampler, policy_version: int) -> list[Episode]:
        """Returns an episode for each order, in order. What the sampler raises ends them all."""
        results: dict[int, Episode] = {}

        def keep(position: int, episode: Episode) -> None:
            results[position] = episode
            self.on_episode(position, episode)

        with self.open(sampler, len(orders)) as pool:
            pool.add(orders, policy_version, keep)
            while len(results) < len(orders):
                pool.advance()
        return [results[position] for position in range(len(orders))]

    @contextlib.contextmanager
    def open(self, sampler: Sampler, most_orders: int) -> Iterator["OpenPool"]:
        """Takes orders until the context is left. About `most_orders` are unfinished at a time, or fewer."""
        raise_open_file_limit()
        with (
            rarer_full_collections(min(most_orders, self.limits.max_concurrent)),
            contextlib.closing(OpenPool(self, sampler)) as pool,
        ):
            yield pool


@dataclass(frozen=True)
class _Queued:
    """An order that is to be started, for the first time or again."""

    order: Order
    number: int
    """How many orders came before it."""
    policy_version: int
    on_final: Callable[[Episode], None]
    tries: int = 1
    replays: LiveEpisode | None = None
    failure: Episode | None = None
    """The result of the try before."""
    needs_thread: bool = False


@dataclass(frozen=True)
class _Running:
    queued: _Queued
    live: LiveEpisode
    on_loop: LoopEpisode | None
    loop: SharedLoop | None
    """These two are None for an episode that has a thread."""


class OpenPool:
    """A pool at work, for one thread to use. It keeps nothing of an episode that is final.

    A round costs only as much as has happened in it.
    """

    def __init__(self, pool: Pool, sampler: Sampler) -> None:
        self._pool, self._limits, self._sampler = pool, pool.limits, sampler
        self._queue = deque[_Queued]()
        self._added = self._final = 0
        self._keys = itertools.count()
        self._running: dict[int, _Running] = {}
        """Each start has a new key, so that late news of an episode that was given up finds nothing."""
        self._ended = deque[tuple[int, Verdict | None]]()
        self._deadlines: list[tuple[float, int]] = []
        """A heap of the earliest times at which episodes can have run out of time."""
        self._loop: SharedLoop | None = None
        self._added_when_blocked = 0
        """The orders up to here get threads. Later ones get a new loop."""
        self._blocked_limit = min(_BLOCKED_SECONDS, self._limits.timeout_seconds / 2)
        self._errors = 0
        self._policy_version: int | None = None
        self._active_at, self._is_waiting = time.monotonic(), False

    def add(
        self, orders: Sequence[Order], policy_version: int, on_episode: Callable[[int, Episode], None]
    ) -> None:
        """`advance` calls `on_episode` with each episode once it is final, and its position in `orders`."""
        if policy_version != self._policy_version:  # each step's first few errors are logged
            self._policy_version, self._errors = policy_version, 0
        for position, order in enumerate(orders):
            self._queue.append(_Queued(order, self._added, policy_version, partial(on_episode, position)))
            self._added += 1

    def advance(self) -> None:
        """Plays one round, in which it pumps the sampler once. Raises what the sampler does."""
        while self._queue and len(self._running) < self._limits.max_concurrent:
            self._start(self._queue.popleft())
        self._pool.on_round(self._final)
        self._report_waiting(has_sampled=self._sampler.pump())
        self._collect_ended()
        self._leave_blocked_loop()
        self._check_deadlines()

    def _report_waiting(self, *, has_sampled: bool) -> None:
        now = time.monotonic()
        # A wait for a grade has a reason of its own, which the grader gives.
        if has_sampled or not self._running or (now - self._active_at > 1 and self._are_all_graded()):
            self._active_at = now
        was_waiting, self._is_waiting = self._is_waiting, now - self._active_at > _QUIET_SECONDS
        if self._is_waiting != was_waiting:
            self._pool.on_wait(self._reason_to_wait() if self._is_waiting else None)

    def _are_all_graded(self) -> bool:
        episodes = (running.live for running in self._running.values())
        return all(each.stopwatch.is_paused and not each.wait_reason for each in episodes)

    def _reason_to_wait(self) -> str:
        reasons = (running.live.wait_reason for running in self._running.values())
        return next(filter(None, reasons), None) or (
            "Episodes are busy in the code of their environment or workflow. Each has up to "
            f"{self._limits.timeout_seconds} s (spec.episodes.timeoutSeconds)."
        )

    def _start(self, queued: _Queued) -> None:
        order, key = queued.order, next(self._keys)
        live = LiveEpisode(
            self._sampler,
            group=order.group,
            seed=seed_of(order.seed, 1),
            with_entropy=self._pool.with_entropy,
            earlier=queued.replays,
        )

        def on_end(verdict: Verdict | None) -> None:
            self._ended.append((key, verdict))

        on_loop, loop = None, None
        needs_thread = queued.needs_thread or queued.number < self._added_when_blocked
        if order.job.play_on_shared_loop and not needs_thread:
            loop = self._loop = self._loop or SharedLoop()
            on_loop = loop.start(order.job.play_on_shared_loop, live, on_end)
        else:
            start_in_thread(order.job, live, on_end)
        self._running[key] = _Running(queued, live, on_loop, loop)
        heapq.heappush(self._deadlines, (time.monotonic() + self._limits.timeout_seconds, key))

    def _collect_ended(self) -> None:
        while self._ended:
            key, verdict = self._ended.popleft()
            if key not in self._running:
                continue
            if verdict is None:
                self._move_to_thread(key)
            else:
                self._finish(key, verdict)

    def _stop(self, key: int) -> _Running:
        running = self._running.pop(key)
        running.live.stop()
        if running.loop and running.loop is not self._loop:  # it was left there alone
            running.loop.close()
        return running

    def _finish(self, key: int, verdict: Verdict) -> None:
        """Keeps the episode's result, or has it tried again."""
        running = self._stop(key)
        queued, live, order = running.queued, running.live, running.queued.order
        if verdict.error:
            self._errors += 1
            if self._errors <= _ERRORS_LOGGED:
                logger.warning("An episode of %s failed: %s", order.job.task, verdict.error)
        episode = episode_record(
            order.job,
            live,
            verdict,
            group=order.group,
            tries=queued.tries,
            policy_version=queued.policy_version,
        )
        # With other replies than those that failed, a try would be a second chance for the model.
        has_judged_same_replies = live.has_replayed_all and episode.is_judged
        if queued.failure and queued.failure.blame == "model" and not has_judged_same_replies:
            episode = replace(queued.failure, tries=queued.tries)
        elif queued.tries < self._limits.tries and _is_worth_retrying(episode):
            self._queue.appendleft(replace(queued, tries=queued.tries + 1, replays=live, failure=episode))
            return
        self._final += 1
        queued.on_final(episode)

    def _move_to_thread(self, key: int) -> None:
        """Starts an episode of the shared loop again, with the replies that it has had. That is no try."""
        running = self._stop(key)
        self._queue.appendleft(replace(running.queued, replays=running.live, needs_thread=True))

    def _leave_blocked_loop(self) -> None:
        """Leaves a blocked loop to the episode that blocks it. All other orders so far get threads."""
        if not self._loop or self._loop.blocked_seconds < self._blocked_limit:
            return
        logger.warning(
            "An episode has blocked the shared event loop for %g s%s. The other episodes of this batch get a "
            "thread each. %s",
            self._blocked_limit,
            self._loop.location(),
            _HOW_NOT_TO_BLOCK,
        )
        self._collect_ended()
        on_loop = {
            key: running.on_loop
            for key, running in self._running.items()
            if running.on_loop and running.loop is self._loop
        }
        blocker = next((key for key, each in on_loop.items() if each.is_running_now), None)
        for key in reversed(on_loop):
            if key != blocker:
                self._move_to_thread(key)
        if blocker is None:
            self._loop.close()
        self._loop, self._added_when_blocked = None, self._added

    def _check_deadlines(self) -> None:
        now, limit = time.monotonic(), self._limits.timeout_seconds
        while self._deadlines and self._deadlines[0][0] <= now:
            _, key = heapq.heappop(self._deadlines)
            if (running := self._running.get(key)) is None:
                continue
            on_loop, seconds_left = running.on_loop, limit - running.live.stopwatch.seconds
            if seconds_left < 0:
                self._finish(key, Verdict("TimedOut", error=self._time_out_message(running)))
            elif on_loop and on_loop.delayed_seconds > limit and not on_loop.is_running_now:
                # Episodes that take turns at blocking would otherwise use up their time one after another.
                self._move_to_thread(key)
            else:
                heapq.heappush(self._deadlines, (now + max(seconds_left, _RECHECK_SECONDS), key))

    def _time_out_message(self, running: _Running) -> str:
        loop, on_loop = running.loop, running.on_loop
        message = f"It did not end in {self._limits.timeout_seconds} s (spec.episodes.timeoutSeconds)."
        if not (loop and on_loop) or on_loop.busy_seconds < self._blocked_limit:
            return message
        location = loop.location() if on_loop.is_running_now else ""
        return (
            f"{message} It blocked the shared event loop for {on_loop.busy_seconds:.1f} s{location}. "
            f"{_HOW_NOT_TO_BLOCK}"
        )

    def close(self) -> None:
        for key in list(self._running):
            self._stop(key)
        if self._loop:
            self._loop.close()
        if self._is_waiting:
            self._pool.on_wait(None)


def _is_worth_retrying(episode: Episode) -> bool:
    return episode.ending == "Error" or (episode.blame == "service" and episode.ending != "TimedOut")
