"""Where ranks leave notes for each other while their collectives cannot be trusted: torchrun's own store."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from grpo_trainer.core.errors import PeerLost

Notes = dict[int, str]
"""By rank: what went wrong, or an empty text. A rank that has not answered is missing."""

_PATIENCE = timedelta(minutes=5)
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.002, 0.25
_NOTE_CHARS = 300


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the store ends with the pod of rank 0
        raise PeerLost(f"torchrun's store does not answer: {error}") from error


class Board:
    """One thread's connection."""

    def __init__(self, address: tuple[str, int], rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        with _reaching():
            store = dist.TCPStore(*address, is_master=False, timeout=_PATIENCE)  # type: ignore[attr-defined]
        self._store: Any = dist.PrefixStore("node-check", store)  # type: ignore[attr-defined]

    def post(self, topic: str, note: str) -> None:
        """A rank posts once on a topic."""
        with _reaching():
            self._store.append(topic, json.dumps([self._rank, note[:_NOTE_CHARS]]) + "\n")
            if note:
                self._store.add(f"{topic}/faults", 1)
            self._store.add(f"{topic}/count", 1)

    def _count(self, key: str) -> int:
        with _reaching():
            return int(self._store.add(key, 0))

    def is_full(self, topic: str) -> bool:
        return self._count(f"{topic}/count") >= self._size

    def has_fault(self, topic: str) -> bool:
        return self._count(f"{topic}/faults") > 0

    def is_passed(self, topic: str) -> bool:
        return self.is_full(topic) and not self.has_fault(topic)

    def read(self, topic: str) -> Notes:
        with _reaching():
            lines = self._store.get(topic).splitlines() if self._store.check([topic]) else []
        return dict(sorted(map(json.loads, lines)))

    def exchange(self, topic: str, note: str, seconds: float) -> Notes:
        """Posts, and waits that long for the others. The first rank to stop waiting decides for all."""
        self.post(topic, note)
        if wait_until(lambda: self.is_full(topic), seconds) and not self.has_fault(topic):
            notes = ""  # the usual case, which stays short for any number of ranks
        else:
            notes = json.dumps(list(self.read(topic).items()))
        with _reaching():
            agreed = json.loads(self._store.compare_set(f"{topic}/agreed", "", notes or "null"))
        return dict.fromkeys(range(self._size), "") if agreed is None else dict(agreed)


def wait_until(holds: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, _FIRST_PAUSE_SECONDS
    while not holds():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(1.25 * pause, _LONGEST_PAUSE_SECONDS)
    return True
