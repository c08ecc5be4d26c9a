"""A queue of runs to reconcile: each waits at most once, runs in one worker at a time, and backs off."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

from grpo_operator import metrics
from grpo_operator.cluster import Key, Outdated
from grpo_operator.kube_api import REQUEST_ERRORS

logger = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 60.0


class WorkQueue:
    def __init__(
        self, reconcile: Callable[[Key], Awaitable[float | None]], *, is_measured: bool = True
    ) -> None:
        """Unless it `is_measured`, only the passes that fail show in metrics."""
        self._is_measured = is_measured
        self._reconcile = reconcile
        self._ready: asyncio.Queue[Key] = asyncio.Queue()
        self._wanted: set[Key] = set()
        self._active: set[Key] = set()
        self._timers: dict[Key, asyncio.TimerHandle] = {}
        self._failures: dict[Key, int] = {}

    def length(self) -> int:
        return len(self._wanted | self._active)

    def add(self, key: Key) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._active:
                self._ready.put_nowait(key)

    async def run(self, workers: int) -> None:
        """If it is cancelled, the passes that were under way wait for the next call."""
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(workers):
                    group.create_task(self._work())
        finally:
            cut_short, self._active = self._active, set()
            self._wanted |= cut_short
            for key in cut_short:
                self._ready.put_nowait(key)

    async def _work(self) -> None:
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._active.add(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            delay = await self._pass(key)
            self._active.discard(key)
            if key in self._wanted:
                self._ready.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _pass(self, key: Key) -> float | None:
        try:
            with metrics.RECONCILE_SECONDS.time() if self._is_measured else contextlib.nullcontext():
                delay = await self._reconcile(key)
        except Exception as error:  # whatever is wrong with one run must not stop the others
            metrics.RECONCILES.labels("conflict" if isinstance(error, Outdated) else "error").inc()
            if isinstance(error, REQUEST_ERRORS):  # in an outage, every run would log a traceback
                logger.warning("Reconciling %s/%s failed: %r", key.namespace, key.name, error)
            elif not isinstance(error, Outdated):
                logger.exception("Reconciling %s/%s failed", key.namespace, key.name)
            failures = self._failures[key] = min(self._failures.get(key, -1) + 1, 16)
            return float(min(_FIRST_BACKOFF_SECONDS * 2**failures, _MAX_BACKOFF_SECONDS))
        if self._is_measured:
            metrics.RECONCILES.labels("ok").inc()
        self._failures.pop(key, None)
        return delay
