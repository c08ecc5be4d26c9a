"""Thousands of steps in a few bytes, so that a status or a termination message can list every export."""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain

from pydantic import Field

from grpo_api.base import Document

MAX_SERIES = 24
MAX_STEP = 10**9 - 1


class Series(Document):
    """Evenly spaced steps."""

    first: int = Field(ge=1, le=MAX_STEP, description="The first step.")
    last: int = Field(ge=1, le=MAX_STEP, description="The last step.")
    stride: int = Field(ge=1, le=MAX_STEP, description="The distance between them.")


def pack(steps: Iterable[int]) -> list[Series]:
    """Packs rising steps into series, and keeps the newest MAX_SERIES of those.

    The spacing changes only with `checkpoints.every`, so few series are needed.
    """
    spans: list[tuple[int, int, int]] = []
    for step in steps:
        if spans:
            first, last, stride = spans[-1]
            if first == last or step - last == stride:
                spans[-1] = (first, step, step - last)
                continue
        spans.append((step, step, 1))
    return [Series(first=first, last=last, stride=stride) for first, last, stride in spans[-MAX_SERIES:]]


def _ranges_after(packed: Iterable[Series], after: int) -> Iterator[range]:
    for series in packed:
        skipped = max(0, (after - series.first) // series.stride + 1)
        steps = range(series.first, series.last + 1, series.stride)[skipped:]
        yield steps
        after = steps[-1] if steps else after


def steps_after(packed: Iterable[Series], after: int) -> Iterator[int]:
    """Yields the steps above `after`.

    They always rise, whatever the series say, since those come from a pod that runs users' code.
    """
    return chain.from_iterable(_ranges_after(packed, after))


def count_between(packed: Iterable[Series], after: int, through: int, *, but: Collection[int]) -> int:
    """Counts the steps above `after` and up to `through` without listing them, as there may be a billion."""
    ranges = (range(r.start, min(r.stop, through + 1), r.step) for r in _ranges_after(packed, after))
    return sum(len(steps) - sum(step in steps for step in but) for steps in ranges)
