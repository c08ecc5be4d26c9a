"""Work that goes on beside training."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(name: str, work: Callable[[], T]) -> Future[T]:
    """Unlike an executor's, this thread does not keep a process that has failed from ending."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future


class BackgroundExecutor(ThreadPoolExecutor):
    """For `asyncio.to_thread`. Work that hangs keeps neither the event loop nor the process from ending."""

    def submit(self, work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return in_background("to_thread", lambda: work(*arguments, **keywords))
