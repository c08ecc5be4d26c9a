"""The advantages of single answers, as TRL defines them: each answer against the others to its prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import fsum, sqrt

Values = Sequence[float | None]
"""What each reward gave one answer. With none at all, the answer is out of its group."""

_EPSILON = 1e-4
_ROUNDING = 1e-8


@dataclass(frozen=True)
class Spread:
    """The mean and the sample's standard deviation of the values that exist. Too few make them NaN."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, values: Values) -> "Spread":
        known = [value for value in values if value is not None]
        mean = fsum(known) / len(known) if known else float("nan")
        squares = fsum((value - mean) ** 2 for value in known)
        return cls(mean, sqrt(squares / (len(known) - 1)) if len(known) > 1 else float("nan"))

    @property
    def is_zero(self) -> bool:
        return self.deviation <= _ROUNDING


def total(values: Values, weights: Sequence[float]) -> float | None:
    weighted = [value * weight for value, weight in zip(values, weights, strict=True) if value is not None]
    return fsum(weighted) if weighted else None


def has_equal_values(group: Sequence[Values]) -> bool:
    """Whether no answer got other rewards than the rest. One that got none is passed over."""
    return len({tuple(values) for values in group if any(value is not None for value in values)}) < 2


def _standardised(value: float | None, mean: float, deviation: float) -> float:
    has_rivals = deviation >= 0  # it is not NaN
    return (value - mean) / (deviation + _EPSILON) if value is not None and has_rivals else 0.0


def _normalised_totals(group: Sequence[Values], weights: Sequence[float]) -> list[float | None]:
    spreads = [Spread.of(column) for column in zip(*group, strict=True)]
    return [
        total(
            [
                None if value is None else _standardised(value, spread.mean, spread.deviation)
                for value, spread in zip(values, spreads, strict=True)
            ],
            weights,
        )
        for values in group
    ]


def group_advantages(
    groups: Sequence[Sequence[Values]], weights: Sequence[float], *, scale: str, normalises_first: bool
) -> tuple[list[list[float]], list[Spread]]:
    """The advantage of each answer of each group, and the spread that each group was measured against.

    `scale` is `group`, `batch` or `none`. `normalises_first` standardises each reward within its group before
    they are added, and then the sums over the batch.
    """
    if normalises_first:
        totals = [_normalised_totals(group, weights) for group in groups]
    else:
        totals = [[total(values, weights) for values in group] for group in groups]
    of_batch = Spread.of([value for group in totals for value in group])
    advantages, spreads = [], []
    for group, own in zip(groups, totals, strict=True):
        of_group = Spread.of(own)
        mean = of_batch.mean if normalises_first else of_group.mean
        spreads.append(spread := of_batch if normalises_first or scale == "batch" else of_group)
        if has_equal_values(group):  # rounding would leave a trace of an advantage
            advantages.append([0.0] * len(own))
        elif scale == "none" and not normalises_first:
            advantages.append([0.0 if value is None else value - mean for value in own])
        else:
            advantages.append([_standardised(value, mean, spread.deviation) for value in own])
    return advantages, spreads
