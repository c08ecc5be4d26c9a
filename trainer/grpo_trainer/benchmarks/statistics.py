"""Scores, their errors, and the difference between two models on the same problems."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

_Z_95 = NormalDist().inv_cdf(0.975)

Values = Sequence[Sequence[float]]
"""For each problem, the value of each of its completions."""


@dataclass(frozen=True)
class Gain:
    mean: float
    low: float
    high: float


def mean_and_stderr(values: Values) -> tuple[float, float]:
    """Gives the mean over problems and its standard error. A problem's samples are not independent."""
    means = [fmean(samples) for samples in values]
    return fmean(means), stdev(means) / math.sqrt(len(means)) if len(means) > 1 else 0.0


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Gives the chance that k of the samples, drawn without replacement, hold a correct one."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def pass_rates(values: Values) -> dict[int, float]:
    """Gives pass@k for the usual k that every problem has samples for, if all values are 0 or 1."""
    if not _are_binary(values):
        return {}
    fewest = min(map(len, values))
    sizes = sorted(k for k in {5, 10, fewest, *(2**power for power in range(11))} if k <= fewest)
    return {k: fmean(pass_at_k(len(each), round(sum(each)), k) for each in values) for k in sizes}


def paired_gain(before: Values, after: Values) -> Gain:
    """Gives the mean difference by problem, with a 95% interval.

    A plain interval has no width when the few differences seen are equal. So two imagined problems join
    the real ones, one that gained and one that lost as much as any two completions differ. For values of 0
    and 1 this is Bonett and Price's adjusted Wald interval for paired proportions.
    """
    differences = [fmean(new) - fmean(old) for old, new in zip(before, after, strict=True)]
    seen = [value for samples in (*before, *after) for value in samples]
    span = max(seen) - min(seen) or 1.0
    padded = [*differences, span, -span]
    centre = fmean(padded)
    error = math.hypot(*(difference - centre for difference in padded)) / len(padded)
    bound = 1.0 if _are_binary([seen]) else math.inf
    return Gain(fmean(differences), max(centre - _Z_95 * error, -bound), min(centre + _Z_95 * error, bound))


def _are_binary(values: Values) -> bool:
    return all(value in (0, 1) for samples in values for value in samples)
