"""Sessions for code that is not async, such as an environment's class."""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any, TypeVar

from grpo_trainer.runtime.outage_wait import OnWait
from grpo_trainer.sessions.opening import open_session
from grpo_trainer.sessions.session import DEFAULT_TIMEOUT_SECONDS, Result, Session

T = TypeVar("T")
_Errands = queue.SimpleQueue[Callable[[], None]]

_starting = threading.Lock()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    """One thread carries all the blocking sessions of a process. A fork does not inherit it."""
    with _starting:
        if (pid := os.getpid()) not in _loops:
            _loops[pid] = asyncio.new_event_loop()
            threading.Thread(target=_loops[pid].run_forever, name="sessions", daemon=True).start()
        return _loops[pid]


def _wait_for(work: Coroutine[Any, Any, T], errands: _Errands | None = None) -> T:
    """Meanwhile, this thread runs the errands that the work hands it."""
    inbox = errands or _Errands()
    future = asyncio.run_coroutine_threadsafe(work, _loop())
    future.add_done_callback(lambda _: inbox.put(lambda: None))
    try:
        while not (future.done() and inbox.empty()):
            try:
                # An episode that has timed out is interrupted, which works only between waits.
                errand = inbox.get(timeout=1)
            except queue.Empty:
                continue
            errand()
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

    def end_processes(self) -> None:
        _wait_for(self._session.end_processes())


@contextlib.contextmanager
def open_blocking_session(
    *,
    image: str | None = None,
    url: str | None = None,
    token: str | None = None,
    on_wait: OnWait = lambda reason: None,
    max_wait_seconds: float | None = None,
) -> Iterator[BlockingSession]:
    """As `open_session`, for a `with` block."""
    stack = contextlib.AsyncExitStack()
    errands = _Errands()
    opening = open_session(
        image=image,
        url=url,
        token=token,
        on_wait=lambda reason: errands.put(partial(on_wait, reason)),
        max_wait_seconds=max_wait_seconds,
    )
    loop = _loop()
    try:
        yield BlockingSession(_wait_for(stack.enter_async_context(opening), errands))
    except GeneratorExit:
        # It was never left. The collector may run on the loop's thread, or after that has ended.
        loop.call_soon_threadsafe(lambda: loop.create_task(stack.aclose()))
        raise
    except BaseException:
        _wait_for(stack.aclose())
        raise
    _wait_for(stack.aclose())
