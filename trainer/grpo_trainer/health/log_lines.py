"""Reads logs that have a row of metrics on each line: JSON Lines, and what a trainer prints to a console."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from grpo_api.base import Json
from grpo_trainer.health.history import number

TRAINING_KEYS = frozenset(("loss", "reward", "grad_norm"))
# As Transformers, ms-swift and LLaMA-Factory name them.
_STEP_KEYS = ("step", "global_step", "current_steps")
_TOTAL_KEYS = ("max_steps", "total_steps")
_STEP_OF_TOTAL = "global_step/max_steps"

_FLAT_DICT = re.compile(r"\{[^{}]*\}")
# Python prints nan and inf bare, so that no parser of literals takes its dicts.
_PAIR = re.compile(r"""['"]([^'"]{1,200})['"]: *(?:tensor\(|np\.float\d+\()?['"]?([^,'"})]*)""")
# The trainer's bar is the one with no title.
_PROGRESS_BAR = re.compile(r" *\d+%\|[^|]*\| *(\d{1,15})/(\d{1,15}) \[")
_OTHER_KINDS = {
    "a log of verl": re.compile(r"actor/(pg_loss|grad_norm)|critic/(score|rewards)/"),
    "a log of OpenRLHF": re.compile(r"\b(act_loss|policy_loss)['\"=]"),
    "a table, such as a CSV export": re.compile(r"\A[^{\n]*\n\"?[\d.]+\"?[,;\t]"),
}


@dataclass(frozen=True)
class Log:
    """Holds the rows of metrics that were found in a log."""

    rows: list[tuple[int, Json]]
    """Each with the number of its line, and with its `step`."""
    total_steps: int | None
    has_steps: bool
    """Whether the log names its steps. If not, the rows are counted in their place."""


def count(value: Any) -> int | None:
    """Reads a logged value as a positive integer. Returns None if it is not one."""
    return int(found) if 1 <= (found := number(value)) <= 2**53 else None


def step_of(row: Json) -> int | None:
    values = [*map(row.get, _STEP_KEYS), str(row.get(_STEP_OF_TOTAL)).partition("/")[0]]
    return next(filter(None, map(count, values)), None)


def _total_of(row: Json) -> int | None:
    values = [*map(row.get, _TOTAL_KEYS), str(row.get(_STEP_OF_TOTAL)).partition("/")[2]]
    return next(filter(None, map(count, values)), None)


def _dicts(line: str) -> Iterator[Json]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(row := json.loads(line), dict):
            yield row
            return
    for text in _FLAT_DICT.findall(line):
        yield {key: None if value in ("None", "null") else value for key, value in _PAIR.findall(text)}


def read_log(text: str) -> Log:
    """Parses a log, and skips each line with no loss, reward or gradient norm, such as a warning."""
    found: list[tuple[int, Json, int]] = []
    bar_step, bar_total = 0, None
    for line_number, line in enumerate(text.split("\n"), 1):
        if bar := _PROGRESS_BAR.match(line):
            bar_step, bar_total = int(bar[1]), int(bar[2])
        for logged in _dicts(line):
            row = {key.removeprefix("train/"): value for key, value in logged.items()}
            # Each node of a job prints the same row.
            if not TRAINING_KEYS.isdisjoint(row) and not (found and found[-1][1] == row):
                found.append((line_number, row, bar_step))
    own_steps = [step_of(row) or 0 for _, row, _ in found]
    bar_steps = [step for _, _, step in found]
    if any(own_steps):
        steps, total = own_steps, _total_of(found[-1][1])
    elif all(before < after for before, after in pairwise([0, *bar_steps])):
        steps, total = bar_steps, bar_total
    else:
        steps, total = [], None
    numbered = zip(found, steps or range(1, len(found) + 1), strict=True)
    return Log([(line, row | {"step": step}) for (line, row, _), step in numbered], total, bool(steps))


def other_kind(text: str) -> str | None:
    """The name of a kind of log that is not read, if the text is of one."""
    return next((name for name, mark in _OTHER_KINDS.items() if mark.search(text)), None)
