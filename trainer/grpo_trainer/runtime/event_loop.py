"""An event loop on a thread of its own, for callers that are not async."""

import asyncio
import threading
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

_SIGNAL_SECONDS = 0.5


class BackgroundLoop:
    """One loop for a whole run, since async clients are bound to the loop that first used them."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="event-loop", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        # A Runner cancels what is still pending when it closes.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def start(self, work: Awaitable[T]) -> Future[T]:
        async def as_coroutine() -> T:
            try:
                return await work
            except SystemExit as error:
                # It would stop the loop, and the caller would wait for ever.
                raise RuntimeError(f"exit({error.code!r}) was called") from error

        return asyncio.run_coroutine_threadsafe(as_coroutine(), self._loop)

    def wait(self, work: Awaitable[T]) -> T:
        future = self.start(work)
        # A signal that another thread has caught wakes no waiting thread, and its handler would wait too.
        while not future.done():
            wait([future], _SIGNAL_SECONDS)
        return future.result()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join(timeout=10)
