"""Chooses the checkpoint to go back to, should the reward have collapsed. Pruning spares the same one."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from grpo_trainer.health.curve import Curve
from grpo_trainer.health.trend import window

_LEAST_ROWS = 10
_NEAR_ROWS = 3
_NOISE_ERRORS = 4
# For normal noise, the median distance between neighbouring values is this many standard deviations.
_MEDIAN_DISTANCE = 0.954


def _around(reward: Curve, row: int, width: int) -> float:
    first = max(0, min(row - width // 2, len(reward) - width))
    return fmean(reward.values[first : first + width])


def _just_after(reward: Curve, row: int) -> float:
    """The batches after a step are those that its weights sampled. For the newest, the last stand in."""
    if row == len(reward):
        return min(reward.values[-1], fmean(reward.values[-_NEAR_ROWS:]))
    return fmean(reward.values[row : row + _NEAR_ROWS])


def nearest_to_peak(reward: Curve, steps: Sequence[int]) -> int | None:
    """The newest of `steps` whose reward is about as high as any has been, or else one beside the peak.

    None if there are too few rewards to tell.
    """
    if len(reward) < _LEAST_ROWS or not steps:
        return None
    width = window(reward)
    peak, peak_row = max(
        (_around(reward, row, width), row) for row in range(0, len(reward), max(1, width // 4))
    )
    gain = peak - fmean(reward.values[:5])
    noise = median(abs(b - a) for a, b in pairwise(reward.values)) / _MEDIAN_DISTANCE
    # The wide window finds a slow decline, and the narrow one a sudden fall.
    least_around = peak - max(gain / 5, _NOISE_ERRORS * noise / math.sqrt(width))
    least_after = peak - max(gain / 2, _NOISE_ERRORS * noise / math.sqrt(_NEAR_ROWS))
    rows = {step: bisect_right(reward.steps, step) for step in steps}
    levels = {step: (_around(reward, row, width), _just_after(reward, row)) for step, row in rows.items()}
    near = [
        step for step, (around, after) in levels.items() if around >= least_around and after >= least_after
    ]
    if near:
        return max(near)
    before = sorted(step for step, row in rows.items() if row <= peak_row)
    neighbours = [*before[-1:], *sorted(set(steps) - set(before))[:1]]
    return max(neighbours, key=lambda step: sum(levels[step]))


def reward_at(reward: Curve, step: int) -> float:
    """The mean of the last few rewards, up to that of the batch which the step's weights sampled."""
    end = bisect_right(reward.steps, step) + 1
    return fmean(reward.values[max(0, end - _NEAR_ROWS) : end])
