"""Sessions for code that is not async, such as an environment's class."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from grpo_trainer.sessions.opening import OnWait, open_session
from grpo_trainer.sessions.session import DEFAULT_TIMEOUT_SECONDS, Result, Session

T = TypeVar("T")

_starting = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """One thread carries all the blocking sessions of a process. A fork does not inherit it."""
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="sessions", daemon=True).start()
        return _loops[pid]


def _wait_for(work: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    try:
        return future.result()
    finally:
        future.cancel()


class BlockingSession:
    """As `Session`, without `await`. Any thread may call it."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def run(self, command: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        return _wait_for(self._session.run(command, timeout_seconds))

    def python(self, code: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        return _wait_for(self._session.python(code, timeout_seconds))

    def write(self, path: str | os.PathLike[str], content: bytes | str) -> None:
        _wait_for(self._session.write(path, content))

    def read(self, path: str | os.PathLike[str]) -> bytes:
        return _wait_for(self._session.read(path))


@contextlib.contextmanager
def open_blocking_session(
    *,
    url: str | None = None,
    token: str | None = None,
    on_wait: OnWait = lambda reason: None,
    max_wait_seconds: float | None = None,
) -> Iterator[BlockingSession]:
    """As `open_session`, for a `with` block. `on_wait` is called from another thread."""
    stack = contextlib.AsyncExitStack()
    opening = open_session(url=url, token=token, on_wait=on_wait, max_wait_seconds=max_wait_seconds)
    try:
        yield BlockingSession(_wait_for(stack.enter_async_context(opening)))
    finally:
        _wait_for(stack.aclose())
