"""Says when a checkpoint is due by time."""

from collections import deque
from collections.abc import Callable
from time import monotonic

# The rest of the limit is for writing the checkpoint, and for a batch that is slower than those before it.
_USABLE_SHARE = 0.9
_REMEMBERED_BATCHES = 16


class SaveClock:
    """A run can save only between batches, so it saves at the last chance that it expects to get in time."""

    def __init__(self, limit_seconds: int, clock: Callable[[], float] | None = None) -> None:
        self._limit_seconds, self._clock = limit_seconds, clock or monotonic
        self._saved_at = self._asked_at = self._clock()
        self._batch_seconds: deque[float] = deque(maxlen=_REMEMBERED_BATCHES)

    def is_due(self) -> bool:
        """Call this once at each chance to save."""
        now = self._clock()
        self._batch_seconds.append(now - self._asked_at)
        self._asked_at = now
        next_chance = now + max(self._batch_seconds)
        return next_chance - self._saved_at > _USABLE_SHARE * self._limit_seconds

    def restart(self) -> None:
        """Notes that the newest chance was taken."""
        self._saved_at = self._asked_at
