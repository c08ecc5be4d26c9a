"""Tells a reward that has fallen to 0 from one that is often 0 by chance, as on a hard task."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import dropwhile
from statistics import fmean

from grpo_trainer.health.curve import Curve
from grpo_trainer.health.trend import CLEAR_Z, LEAST_ROWS, rank_z

_LEAST_ZEROS = _LEAST_BEFORE = 3
# Small batches can earn nothing for some steps, so a reward that was uneven must stay at 0 for longer.
_LEAST_STEPS_IF_UNEVEN = 15
# Summed over steps. A few lucky completions earn less.
_LEAST_EARNED = 0.25
# Lower values can be even because each is one lucky completion.
_LEAST_IF_EVEN = 0.07
_P_VALUE_IF_NEVER_ZERO, _P_VALUE_IF_SPARSE = 0.06, 1e-4
# One value above 0 outweighs this many at 0, in finding where a curve's time at 0 began.
_BLIP_COST = 4


@dataclass(frozen=True)
class Fall:
    """Describes a fall to 0 by the mean before it, the mean since, and the step at which it came."""

    before: float
    end: float
    since_step: int


def _rows_at_zero(values: Sequence[float], zero: float) -> int:
    """The length of the last stretch whose values are nearly all at most `zero`."""
    rows = best = score = 0
    for count, value in enumerate(reversed(values), 1):
        score += 1 if value <= zero else -_BLIP_COST
        if score > best:
            rows, best = count, score
        elif score < best - 3 * _BLIP_COST:
            break
    return rows


def _log_binomial(first: int, second: int) -> float:
    """The logarithm of the number of orders of two kinds of things."""
    return math.lgamma(first + second + 1) - math.lgamma(first + 1) - math.lgamma(second + 1)


def _is_significant(before: Sequence[float], after: Sequence[float], zero: float) -> bool:
    """Whether chance would rarely put so many of the zeros last, as in Fisher's exact test."""
    early, late = (sum([value <= zero for value in values]) for values in (before, after))
    if late < _LEAST_ZEROS or late / len(after) <= early / len(before):
        return False
    log_p_value = (
        _log_binomial(early, len(before) - early)
        + _log_binomial(late, len(after) - late)
        - _log_binomial(early + late, len(before) + len(after) - early - late)
    )
    # The limit falls as the run grows, since it is tested again at every step.
    limit = _P_VALUE_IF_NEVER_ZERO * (_LEAST_BEFORE / len(before)) ** 2
    return log_p_value <= math.log(min(limit, _P_VALUE_IF_SPARSE) if early else limit)


def _is_steady(before: Sequence[float], blocks: Sequence[float], zero: float) -> bool:
    # A few values cannot reach a clear z, so a rank correlation of -0.9 will do if none was 0 before.
    needed_z = min(CLEAR_Z, 0.9 * math.sqrt(len(blocks) - 1)) if min(before) > zero else CLEAR_Z
    return len(before) >= _LEAST_BEFORE and rank_z(blocks) <= -needed_z


def fall_to_zero(curve: Curve) -> Fall | None:
    """A fall to a tenth of the curve's height or less, which has either lasted or come steadily."""
    if len(curve) < LEAST_ROWS:
        return None
    values, blocks = curve.values, curve.blocks()
    # A fall within the first rows leaves no block at the curve's height.
    zero = max(sorted(blocks)[-2], fmean(values[:_LEAST_BEFORE])) / 10
    if zero <= 0 or not 0 < (rows := _rows_at_zero(values, zero)) < len(curve):
        return None
    # The zeros from before a reward was first earned do not show how often it is 0 by chance.
    before, after = list(dropwhile(lambda value: value <= zero, values[:-rows])), values[-rows:]
    if not before or (level := fmean(before)) <= 2 * (end := fmean(after)):
        return None
    fall, steps_per_row = Fall(level, end, curve.steps[-rows]), curve.steps[-1] / len(curve)
    if _is_steady(values[:-rows], blocks, zero):
        return fall
    is_even = len(before) >= _LEAST_BEFORE and min(before) >= max(level / 2, _LEAST_IF_EVEN)
    has_lasted = rows * steps_per_row >= _LEAST_STEPS_IF_UNEVEN
    if sum(before) * steps_per_row < _LEAST_EARNED or not (is_even or has_lasted):
        return None
    if len(before) < _LEAST_BEFORE:
        # So few values show no rate of zeros, so the run must have begun high, and have stayed at 0 since.
        return fall if values[0] > zero and rows > _LEAST_ZEROS and end <= zero / 10 else None
    return fall if _is_significant(before, after, zero) else None
