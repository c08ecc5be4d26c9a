"""Bounds the requests that a rank has under way."""

import asyncio
import contextlib
import heapq
import itertools
from collections.abc import AsyncIterator


class Slots:
    """This is a semaphore whose size can change, and that lets the lowest number go first."""

    def __init__(self) -> None:
        self._size, self._taken, self._arrivals = 1, 0, itertools.count()
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []

    def resize(self, size: int) -> None:
        self._size = size
        self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and self._taken < self._size:
            _, _, turn = heapq.heappop(self._waiting)
            if not turn.cancelled():
                self._taken += 1
                turn.set_result(None)

    @contextlib.asynccontextmanager
    async def taken(self, number: int) -> AsyncIterator[None]:
        turn = asyncio.Future[None]()
        heapq.heappush(self._waiting, (number, next(self._arrivals), turn))
        self._hand_out()
        try:
            await turn
            yield
        finally:
            if turn.done() and not turn.cancelled():
                self._taken -= 1
                self._hand_out()
