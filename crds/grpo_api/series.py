"""Thousands of steps in a few bytes, so that a status or a termination message can list every export."""

from collections.abc import Iterable, Iterator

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
    """Takes rising steps. The spacing changes only with `checkpoints.every`; past the limit the oldest go."""
    runs: list[list[int]] = []
    for step in steps:
        if runs and (runs[-1][0] == runs[-1][1] or step - runs[-1][1] == runs[-1][2]):
            runs[-1][1:] = step, step - runs[-1][1]
        else:
            runs.append([step, step, 1])
    return [Series(first=first, last=last, stride=stride) for first, last, stride in runs[-MAX_SERIES:]]


def steps_after(packed: Iterable[Series], after: int) -> Iterator[int]:
    """Always rising, whatever the series say: they come from a pod that runs users' code."""
    for series in packed:
        skipped = max(0, (after - series.first) // series.stride + 1)
        steps = range(series.first, series.last + 1, series.stride)[skipped:]
        yield from steps
        after = steps[-1] if steps else after
