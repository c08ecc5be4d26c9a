"""Decides how many groups to launch, and which to train on, when sampling runs ahead of training."""

import itertools
import math

# Groups that have finished and wait when the learner asks for a batch, in batches. Those beyond the first
# even out the batches for which fewer finish.
_STOCK = 1.5
# The share of the stock's error that one launch makes up for. A launch shows only some batches later, so
# more would overshoot.
_GAIN = 0.5


class Window:
    """It holds the groups that have been launched and not yet taken, each under a rising serial number.

    A group that is launched at batch `n` is taken by batch `n + max_staleness`, and none is ever dropped.
    """

    def __init__(self, per_batch: int, max_staleness: int) -> None:
        self._per_batch, self._max_staleness = per_batch, max_staleness
        self._serials = itertools.count()
        self._due: dict[int, int] = {}
        """The last batch that may take each group. Neither keys nor values fall."""
        self._finished: set[int] = set()

    @property
    def has_finished_a_batch(self) -> bool:
        return len(self._finished) >= self._per_batch

    def wanted(self, batches_left: int) -> int:
        """How many groups to launch before a batch, which counts among the `batches_left`.

        A full window could only be taken in its order, with every token as old as the bound allows. So this
        asks for no more than keeps the learner fed, and for at least enough to sample during the update.
        """
        size, held = self._per_batch, len(self._due)
        room = min(self._max_staleness + 1, batches_left) * size - held
        feeding = size + math.ceil(_GAIN * (_STOCK * size - len(self._finished)))
        return max(0, min(max(feeding, 2 * size - held), room))

    def launch(self, batch: int, *, is_due_at_once: bool = False) -> int:
        """Adds one of the groups that are `wanted`. Only the first batch's worth may be due at once."""
        self._due[serial := next(self._serials)] = batch if is_due_at_once else batch + self._max_staleness
        return serial

    def finish(self, serial: int) -> None:
        self._finished.add(serial)

    def replace(self, serial: int, batch: int) -> int:
        """Gives the place of a finished group to a new one, and returns that one's serial number."""
        self._remove(serial)
        return self.launch(batch)

    def take(self, batch: int) -> list[int] | None:
        """Removes and returns the batch's groups: the oldest that have finished.

        None means to wait, since too few have, or since later batches could not take the rest in time.
        """
        if not self.has_finished_a_batch:
            return None
        taken = sorted(self._finished)[: self._per_batch]
        chosen = set(taken)
        left = (due for serial, due in self._due.items() if serial not in chosen)
        if any(due < batch + 1 + at // self._per_batch for at, due in enumerate(left)):
            return None
        for serial in taken:
            self._remove(serial)
        return taken

    def _remove(self, serial: int) -> None:
        self._finished.remove(serial)
        del self._due[serial]
