"""An event loop that knows whose code it is running, and for how long each has kept it busy."""

import asyncio
import selectors
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

_LONG_SECONDS = 1


@dataclass(eq=False)
class Owner:
    """An owner is an episode, as the loop sees it. All tasks and callbacks that it starts are its own."""

    on_exit: Callable[[BaseException], None] = lambda error: None
    """It is called with a SystemExit or a KeyboardInterrupt, which would have stopped the whole loop."""
    tasks: set["asyncio.Task[Any]"] = field(default_factory=set)
    """These are the ones that have not ended."""
    busy_seconds: float = 0.0
    long_calls: int = 0


@dataclass(frozen=True)
class Usage:
    """This is how the loop's time has been spent since it started, as one owner sees it."""

    own_seconds: float
    others_seconds: float
    others_long_calls: int


OWNER = ContextVar[Owner | None]("owner", default=None)


class Meter:
    """Adds up the time that the loop spends in callbacks. The loop's thread writes it, and any may read."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._total = Owner()
        self.nobody = Owner()
        """It stands for the loop itself, and for callbacks whose owner is not known."""
        self._running: Owner | None = None
        self._since = time.monotonic()

    def switch_to(self, owner: Owner | None) -> None:
        """Notes whose code runs from now on. None means that the loop is idle."""
        with self._lock:
            now = time.monotonic()
            if self._running:
                for each in (self._running, self._total):
                    each.busy_seconds += now - self._since
                    if now - self._since > _LONG_SECONDS:
                        each.long_calls += 1
            self._running, self._since = owner, now

    def running(self) -> tuple[Owner | None, float]:
        """Tells whose code is running, and for how many seconds it has not let any other run."""
        with self._lock:
            return self._running, time.monotonic() - self._since if self._running else 0.0

    def usage(self, owner: Owner) -> Usage:
        with self._lock:
            own, others = owner.busy_seconds, self._total.busy_seconds - owner.busy_seconds
            if self._running is owner:
                own += time.monotonic() - self._since
            elif self._running:
                others += time.monotonic() - self._since
            return Usage(own, others, self._total.long_calls - owner.long_calls)


class _MeteredSelector(selectors.DefaultSelector):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self._meter = meter

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._meter.switch_to(None)
        try:
            return super().select(timeout)
        finally:
            self._meter.switch_to(self._meter.nobody)


class MeteredLoop(asyncio.SelectorEventLoop):
    """This loop books each callback to the `OWNER` of its context. Tasks advance through `call_soon`."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        super().__init__(_MeteredSelector(meter))

    def _metered(self, callback: Callable[..., object], *arguments: Any) -> None:
        owner = OWNER.get() or self._meter.nobody
        self._meter.switch_to(owner)
        try:
            callback(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            owner.on_exit(error)
        finally:
            self._meter.switch_to(self._meter.nobody)

    def call_soon(self, callback: Any, *arguments: Any, **options: Any) -> asyncio.Handle:  # type: ignore[override]
        return super().call_soon(self._metered, callback, *arguments, **options)

    def call_at(self, when: float, callback: Any, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        return super().call_at(when, self._metered, callback, *arguments, **options)

    def create_task(self, coro: Any, **options: Any) -> "asyncio.Task[Any]":
        task: asyncio.Task[Any] = super().create_task(coro, **options)
        if owner := OWNER.get():
            owner.tasks.add(task)
            task.add_done_callback(owner.tasks.discard)
        return task
