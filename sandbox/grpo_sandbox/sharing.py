"""Does identical work once."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_BYTES_PER_ENTRY = 256


@dataclass
class _Work(Generic[T]):
    task: asyncio.Task[T]
    callers: int = 0


class Shared(Generic[T]):
    """Callers with one key share one task, which is cancelled when the last of them leaves.

    Results are remembered until they exceed `capacity` bytes, least recently used first. Errors never are.
    """

    def __init__(self, capacity: int, size_of: Callable[[T], int]) -> None:
        self._free = capacity
        self._size_of = size_of
        self._running: dict[bytes, _Work[T]] = {}
        self._done: OrderedDict[bytes, T] = OrderedDict()

    def __contains__(self, key: bytes) -> bool:
        return key in self._done or key in self._running

    async def get(self, key: bytes, compute: Callable[[], Coroutine[None, None, T]]) -> T:
        if key in self._done:
            self._done.move_to_end(key)
            return self._done[key]
        if key not in self._running:
            self._running[key] = _Work(asyncio.create_task(self._remember(key, compute)))
        work = self._running[key]
        work.callers += 1
        try:
            return await asyncio.shield(work.task)
        finally:
            work.callers -= 1
            if not work.callers:
                del self._running[key]
                work.task.cancel()

    async def _remember(self, key: bytes, compute: Callable[[], Coroutine[None, None, T]]) -> T:
        result = self._done[key] = await compute()
        self._free -= self._size_of(result) + _BYTES_PER_ENTRY
        while self._free < 0:
            self._free += self._size_of(self._done.popitem(last=False)[1]) + _BYTES_PER_ENTRY
        return result
