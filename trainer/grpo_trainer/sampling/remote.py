"""A sampler for a server, which is asked for each completion by itself."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.runtime.event_loop import BackgroundLoop

_PAUSE_SECONDS = 0.02


class RemoteSampler:
    """Runs `complete` for each request on `loop`, where the callbacks of its futures also run.

    `on_token` and `check` are called in the thread that pumps. What they raise ends sampling.
    """

    def __init__(
        self,
        loop: BackgroundLoop,
        complete: Callable[[Request], Awaitable[Rollout]],
        on_token: Callable[[], None],
        check: Callable[[], None],
    ) -> None:
        self._loop, self._complete, self._on_token, self._check = loop, complete, on_token, check
        self._progress = threading.Event()
        self._open: set[Future[Rollout]] = set()
        self._failure: Exception | None = None
        self._is_closed = False

    def note_progress(self) -> None:
        self._progress.set()

    async def _answer(self, request: Request) -> Rollout:
        if self._is_closed:  # the thread of an episode that was stopped can still ask
            raise asyncio.CancelledError
        try:
            return await self._complete(request)
        except Exception as failure:
            self._failure = failure
            # The fault is not the episode's, so it is not told. `pump` ends them all.
            return await asyncio.Future[Rollout]()

    def submit(self, request: Request) -> Future[Rollout]:
        future = self._loop.start(self._answer(request))
        self._open.add(future)
        future.add_done_callback(self._on_done)
        return future

    def _on_done(self, future: Future[Rollout]) -> None:
        self._open.discard(future)
        self.note_progress()

    def pump(self) -> bool:
        if has_progressed := self._progress.wait(_PAUSE_SECONDS):
            self._progress.clear()
            self._on_token()
        if self._failure:
            raise self._failure
        self._check()
        return has_progressed or bool(self._open)

    def close(self) -> None:
        """Cancels the requests that are under way, and waits for the callbacks of those that have ended."""
        self._is_closed = True
        for future in self._open.copy():
            future.cancel()
        self._loop.wait(asyncio.sleep(0))
