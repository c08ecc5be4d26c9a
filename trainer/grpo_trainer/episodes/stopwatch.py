"""Measures the time that counts towards an episode's time-out."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Stopwatch:
    """Counts the seconds of a clock, except while paused. Any thread may use it, and pauses may overlap."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._lock, self._pauses = clock, threading.Lock(), 0
        self._counted, self._read_at = 0.0, clock()

    def _read(self, more_pauses: int) -> float:
        with self._lock:
            before, self._read_at = self._read_at, self._clock()
            if not self._pauses:
                self._counted += self._read_at - before
            self._pauses += more_pauses
            return self._counted

    @property
    def seconds(self) -> float:
        return self._read(0)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._read(1)
        try:
            yield
        finally:
            self._read(-1)
