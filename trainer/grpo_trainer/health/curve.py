"""One metric over the steps of a run."""

from array import array
from bisect import bisect_right
from collections.abc import Sequence

_MAX_BLOCKS = 128
# Sums and squares of values up to this cannot overflow.
_LARGEST = 1e100


class Curve:
    """Holds the finite values of one metric, at rising steps.

    It also sums them in blocks of equal size, which merge in pairs as it grows. So a test of the whole
    curve costs the same at step 100,000 as at step 128.
    """

    def __init__(self) -> None:
        self.steps = array("q")
        self.values = array("d")
        self.block_size = 1
        self._sums: list[float] = []
        self._open_sum = 0.0

    def __len__(self) -> int:
        return len(self.values)

    def append(self, step: int, value: float) -> None:
        if not -_LARGEST < value < _LARGEST:
            value = _LARGEST if value > 0 else -_LARGEST
        self.steps.append(step)
        self.values.append(value)
        self._open_sum += value
        if len(self.values) % self.block_size:
            return
        self._sums.append(self._open_sum)
        self._open_sum = 0.0
        if len(self._sums) == _MAX_BLOCKS:
            self._sums = [a + b for a, b in zip(self._sums[::2], self._sums[1::2], strict=True)]
            self.block_size *= 2

    def blocks(self) -> list[float]:
        """The mean of each whole block."""
        return [total / self.block_size for total in self._sums]

    def mean(self) -> float:
        return (sum(self._sums) + self._open_sum) / len(self)

    def sum_after(self, step: int) -> float:
        return sum(self.values[bisect_right(self.steps, step) :])

    def recent(self, steps: int, *, min_rows: int) -> Sequence[float]:
        """The values of the last so many steps, or more if those are too few."""
        first = bisect_right(self.steps, self.steps[-1] - steps)
        return self.values[max(0, min(first, len(self) - min_rows)) :]
