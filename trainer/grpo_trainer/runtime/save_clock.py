"""Says when a checkpoint is due by time."""

import math
from collections import deque
from collections.abc import Callable
from time import monotonic

# The rest of the limit is for writing the checkpoint, and for a batch that is slower than those before it.
_USABLE_SHARE = 0.9
_REMEMBERED_BATCHES = 16
_LEAST_SECONDS = 600
_SECONDS_BETWEEN_FAULTS = 4 * 3600
# So storage is idle most of the time, and a stop seldom has to wait for an earlier save.
_WRITES_APART = 10


def interval_seconds(held_seconds: float, writing_seconds: float) -> float:
    """How often to save, if a save holds training and is written for that long.

    Young's formula gives the interval at which saves and redone steps together cost least.
    """
    best = math.sqrt(2 * held_seconds * _SECONDS_BETWEEN_FAULTS)
    return max(best, _WRITES_APART * writing_seconds, _LEAST_SECONDS)


class SaveClock:
    """A run can save only between batches, so at the latest it saves at the last chance before the limit."""

    def __init__(self, limit_seconds: int, clock: Callable[[], float] | None = None) -> None:
        self._limit_seconds, self._clock = limit_seconds, clock or monotonic
        self._saved_at = self._asked_at = self._clock()
        self._batch_seconds: deque[float] = deque(maxlen=_REMEMBERED_BATCHES)
        self.held_seconds = self.writing_seconds = 0.0
        """Of the last save. The second is infinite while it is under way."""

    def is_due(self) -> bool:
        """Call this once at each chance to save."""
        now = self._clock()
        self._batch_seconds.append(now - self._asked_at)
        self._asked_at = now
        next_chance = now + max(self._batch_seconds)
        return next_chance - self._saved_at > _USABLE_SHARE * self._limit_seconds

    def is_worthwhile(self) -> bool:
        """Whether a save at the newest chance costs less than the steps that a fault would lose."""
        return self._asked_at - self._saved_at >= interval_seconds(self.held_seconds, self.writing_seconds)

    def restart(self) -> None:
        """Notes that the newest chance was taken."""
        self._saved_at, self.held_seconds, self.writing_seconds = self._asked_at, 0.0, math.inf
