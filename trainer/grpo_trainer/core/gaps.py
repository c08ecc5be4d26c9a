"""Tells a real gap between two models' log-probabilities from a few odd tokens."""

import math

import numpy as np


def excessive_mean(sizes_N: np.ndarray, limit: float) -> float | None:
    """The mean of these sizes, if it is above the limit by two standard errors."""
    if len(sizes_N) < 2:
        return None
    mean, error = float(sizes_N.mean()), sizes_N.std(ddof=1) / math.sqrt(len(sizes_N))
    return mean if mean - 2 * error > limit else None
