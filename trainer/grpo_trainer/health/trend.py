"""Tests of a curve's shape. None of them can be swayed by a single value."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from grpo_trainer.health.curve import Curve

MIN_ROWS = 20
_OPENINGS = (5, 10, 20, 40, 80, 160)
_PEAK_ERRORS = 5.5
CLEAR_Z = 4
LEAST_ROWS = 5


@dataclass(frozen=True)
class Trend:
    start: float
    end: float
    gain: float
    """From the start to the last third, which is steadier than `end`."""
    error: float
    """The standard error of the gain."""
    z: float
    """The evidence of a rise, in standard errors."""


@dataclass(frozen=True)
class Collapse:
    start: float
    peak: float
    end: float
    peak_step: int


def _trimmed_mean(values: Sequence[float]) -> float:
    """The mean without the highest and the lowest value."""
    return sum(sorted(values)[1:-1]) / (len(values) - 2)


def _noise(values: Sequence[float]) -> float:
    """The spread of one value, from the differences of neighbours. One odd value makes the largest two."""
    squares = sorted([(b - a) * (b - a) for a, b in pairwise(values)])[:-2]
    return math.sqrt(sum(squares) / len(squares) / 2)


def rank_z(values: Sequence[float]) -> float:
    """Spearman's correlation with time, in standard errors."""
    ordered, count = sorted(values), len(values)
    ranks = [bisect_left(ordered, value) + bisect_right(ordered, value) - count for value in values]
    spread = sum([rank * rank for rank in ranks]) * count * (count + 1) / 12
    return sum([place * rank for place, rank in enumerate(ranks)]) / math.sqrt(spread) if spread else 0.0


def window(curve: Curve) -> int:
    """How many values in a row are averaged to give a level."""
    return min(max(len(curve) // 8, 5), 50)


def ends(curve: Curve) -> tuple[float, float]:
    """Where a curve that is not empty started, and where it is now."""
    if len(curve) < 10:
        return curve.values[0], curve.values[-1]
    return _trimmed_mean(curve.values[: window(curve)]), _trimmed_mean(curve.values[-window(curve) :])


def trend(curve: Curve) -> Trend:
    """Measures how far a curve has risen, and how surely. It needs MIN_ROWS values."""
    blocks, width = curve.blocks(), window(curve)
    last_third = blocks[-(len(blocks) // 3) :]
    late, late_rows = _trimmed_mean(last_third), len(last_third) * curve.block_size
    noise = max(_noise(curve.values[:200]), _noise(curve.values[-200:]), 1e-9 * abs(late), 1e-12)
    # A quick rise to a plateau has hardly any slope, so the opening is also compared with the end. That is
    # several tests, which the 1 pays for.
    opening_z = max(
        (late - _trimmed_mean(curve.values[:rows])) / (noise * math.sqrt(1 / rows + 1 / late_rows)) - 1
        for rows in _OPENINGS
        if 3 * rows <= len(curve)
    )
    error = noise * math.sqrt(1 / width + 1 / late_rows)
    start, end = ends(curve)
    return Trend(start, end, late - start, error, max(rank_z(blocks), opening_z))


def collapse(curve: Curve) -> Collapse | None:
    """Finds a rise, then a fall of half the gain or more, both far beyond noise. It needs MIN_ROWS values."""
    blocks, size, width = curve.blocks(), curve.block_size, window(curve)
    span = max(5, width // size)
    peak, first = max((_trimmed_mean(blocks[i : i + span]), i) for i in range(len(blocks) - span + 1))
    start, end = ends(curve)
    fall = peak - end
    if fall < (peak - start) / 2 or fall < abs(peak) / 10:
        return None
    # The noise of blocks includes the slow wandering that neighbouring rows share.
    noise = max(_noise(blocks) * math.sqrt(size), _noise(curve.values[-max(width, MIN_ROWS) :]))
    margin = _PEAK_ERRORS * noise * math.sqrt(1 / width + 1 / (span * size))
    # A quick rise is over before the first window is. Fewer values show it, at twice the margin.
    rose = peak - start > margin or peak - _trimmed_mean(curve.values[:5]) > 2 * margin
    if fall <= margin or not rose:
        return None
    return Collapse(start, peak, end, curve.steps[(first + span) * size - 1])


def rise(curve: Curve) -> tuple[float, float] | None:
    """Returns a curve's start and end, if it ends clearly higher.

    Unlike `trend`, it judges a curve of a few values too.
    """
    if len(curve) < LEAST_ROWS:
        return None
    start, end = ends(curve)
    start = min(start, curve.values[0])  # a format can be learned within a row or two
    if end - start <= max(abs(start), abs(end)) / 20:
        return None
    is_clear = len(curve) >= MIN_ROWS and trend(curve).z >= CLEAR_Z
    return (start, end) if is_clear or end - start > 3 * _noise(curve.values[:200]) else None
