"""A sampler for a server, which is asked for each completion by itself."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.runtime.event_loop import BackgroundLoop

_PAUSE_SECONDS = 0.02


class RemoteSampler:
    def __init__(
        self,
        loop: BackgroundLoop,
        complete: Callable[[Request], Awaitable[Rollout]],
        on_progress: Callable[[], None],
    ) -> None:
        """`on_progress` is called in the thread that pumps."""
        self._loop, self._complete, self._on_progress = loop, complete, on_progress
        self._moved = threading.Event()
        self._open = 0
        self._failure: Exception | None = None

    def moved(self) -> None:
        self._moved.set()

    async def _answer(self, request: Request) -> Rollout:
        self._open += 1
        try:
            return await self._complete(request)
        except Exception as failure:
            self._failure = failure
            # The fault is not the episode's, so it is not told. `pump` ends them all.
            return await asyncio.Future[Rollout]()
        finally:
            self._open -= 1
            self.moved()

    def submit(self, request: Request) -> Future[Rollout]:
        return self._loop.start(self._answer(request))

    def pump(self) -> bool:
        if has_moved := self._moved.wait(_PAUSE_SECONDS):
            self._moved.clear()
            self._on_progress()
        if self._failure:
            raise self._failure
        return has_moved or self._open > 0
