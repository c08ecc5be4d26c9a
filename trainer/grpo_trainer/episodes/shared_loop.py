"""Plays many episodes on one event loop, and keeps one that blocks it from being the others' fault."""

import asyncio
import contextlib
import contextvars
import sys
import threading
import time
import traceback
from collections.abc import Awaitable, Callable

from grpo_trainer.core.episode import Verdict
from grpo_trainer.episodes.errors import error_verdict
from grpo_trainer.episodes.loop_usage import OWNER, Meter, MeteredLoop, Owner
from grpo_trainer.episodes.play import LiveEpisode
from grpo_trainer.episodes.stopwatch import Stopwatch
from grpo_trainer.episodes.threads import interrupt_soon
from grpo_trainer.rewards.custom.exceptions import location_in
from grpo_trainer.runtime.background import BackgroundExecutor
from grpo_trainer.runtime.playing_now import EPISODE

OnEnd = Callable[[Verdict | None], None]
"""It gets None if the episode has failed in a way that another episode on the loop may have caused."""


class LoopEpisode:
    """This is an episode on a shared loop. Its stopwatch stands still while the others' code runs."""

    def __init__(
        self,
        play: Callable[[LiveEpisode], Awaitable[Verdict]],
        episode: LiveEpisode,
        meter: Meter,
        on_end: OnEnd,
    ) -> None:
        self._play, self._episode, self._meter, self._on_end = play, episode, meter, on_end
        self._owner = Owner(on_exit=lambda error: on_end(error_verdict(error)))
        self._at_start = meter.usage(self._owner)
        episode.stopwatch = Stopwatch(lambda: time.monotonic() - self.delayed_seconds)

    @property
    def busy_seconds(self) -> float:
        """This is how long its own code has had the loop."""
        return self._meter.usage(self._owner).own_seconds

    @property
    def delayed_seconds(self) -> float:
        """This is how long other code has had the loop since the episode started."""
        return self._meter.usage(self._owner).others_seconds - self._at_start.others_seconds

    @property
    def is_running_now(self) -> bool:
        return self._meter.running()[0] is self._owner

    def start(self) -> "asyncio.Task[Verdict]":
        """Starts its task. Call it on the loop, in a new context."""
        OWNER.set(self._owner)
        EPISODE.set(self._episode)
        task = asyncio.create_task(self._play_and_clean_up())
        task.add_done_callback(self._report)
        return task

    async def _play_and_clean_up(self) -> Verdict:
        try:
            return await self._play(self._episode)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return error_verdict(error)
        finally:
            # As at the end of `asyncio.run`.
            left = self._owner.tasks - {asyncio.current_task()}
            for task in left:
                task.cancel()
            await asyncio.gather(*left, return_exceptions=True)

    def _report(self, task: "asyncio.Task[Verdict]") -> None:
        if task.cancelled():  # perhaps by a workflow that cancels all tasks of its loop
            self._on_end(None)
            return
        verdict = error_verdict(error) if (error := task.exception()) else task.result()
        # A time limit in the workflow's own code may have passed while another episode had the loop.
        was_held_up = self._meter.usage(self._owner).others_long_calls > self._at_start.others_long_calls
        self._on_end(None if verdict.error and was_held_up else verdict)


class SharedLoop:
    """This is an event loop, in a thread of its own, that runs nothing but episodes.

    Its methods are for the pool's thread, and never wait for the loop.
    """

    def __init__(self) -> None:
        self._meter = Meter()
        self._loop = MeteredLoop(self._meter)
        self._loop.set_default_executor(BackgroundExecutor())
        self._tasks: dict[LoopEpisode, asyncio.Task[Verdict]] = {}
        self._is_closing = self._is_finished = False
        self._thread = threading.Thread(target=self._run, name="episodes", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop):
            while not self._is_finished:  # a workflow can stop the loop too
                self._loop.run_forever()

    def _call(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def start(
        self, play: Callable[[LiveEpisode], Awaitable[Verdict]], episode: LiveEpisode, on_end: OnEnd
    ) -> LoopEpisode:
        """Starts the episode. `on_end` is called in the loop's thread, and only its first call counts."""
        on_loop = LoopEpisode(play, episode, self._meter, on_end)

        def begin() -> None:
            if not episode.is_stopped:
                self._tasks[on_loop] = task = on_loop.start()
                task.add_done_callback(forget)

        def forget(_: object) -> None:
            del self._tasks[on_loop]
            self._finish_if_idle()

        def cancel() -> None:
            if task := self._tasks.get(on_loop):
                task.cancel()

        self._call(begin)
        episode.on_stop(lambda: self._call(cancel))
        return on_loop

    @property
    def blocked_seconds(self) -> float:
        """This is how long the code that has the loop now has kept it."""
        return self._meter.running()[1]

    def location(self) -> str:
        """Names the line that the loop is running, for the end of a message."""
        frame = sys._current_frames().get(self._thread.ident or 0)
        return location_in(traceback.extract_stack(frame)) if frame else ""

    def _finish_if_idle(self) -> None:
        if self._is_closing and not self._tasks:
            self._is_finished = True
            self._loop.stop()

    def close(self) -> None:
        """Ends the loop once its episodes, which must have been stopped, have cleaned up."""
        if not self._is_closing:
            self._is_closing = True
            self._call(self._finish_if_idle)
            interrupt_soon(self._thread)
