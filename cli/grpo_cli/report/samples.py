"""Picks a few completions from the start, the middle and the end of a run."""

import importlib.util
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from grpo_api.base import Json
from grpo_trainer.health.folder import whole_rows
from grpo_trainer.health.history import number

_STEPS = 4
_PER_STEP = 3
_MAX_CHARS = 6000
_NOT_REWARDS = ("step", "advantage")

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    prompt: str
    completion: str
    rewards: dict[str, float]
    source: str = ""
    """Its name, in a mixture."""


def read_samples(folder: Path) -> dict[int, list[Sample]]:
    """By step. Within a step and a source they run from the highest sum of rewards to the lowest."""
    by_step: dict[int, list[Sample]] = {}
    for row in whole_rows(folder / "samples.jsonl"):
        if isinstance(step := row.get("step"), int):
            by_step.setdefault(step, []).append(_sample(row, row.get("rewards")))
    by_step = by_step or dict(_from_parquet(folder / "completions"))

    def total(sample: Sample) -> float:
        return sum(filter(math.isfinite, sample.rewards.values()))

    def some(samples: Sequence[Sample]) -> Iterator[Sample]:
        for source in dict.fromkeys(sample.source for sample in samples):
            own = (sample for sample in samples if sample.source == source)
            yield from _spread(sorted(own, key=total, reverse=True), _PER_STEP)

    return {step: list(some(by_step[step])) for step in _spread(sorted(by_step), _STEPS)}


def _spread(items: Sequence[T], count: int) -> list[T]:
    """The first, the last, and others evenly between."""
    if len(items) <= count:
        return list(items)
    return [items[round(place * (len(items) - 1) / (count - 1))] for place in range(count)]


def _from_parquet(folder: Path) -> Iterator[tuple[int, list[Sample]]]:
    ends = {file: file.stem.rpartition("_")[2] for file in folder.glob("*.parquet")}
    files = sorted((int(end), file) for file, end in ends.items() if end.isdecimal())
    if not files or importlib.util.find_spec("pyarrow") is None:
        return
    import pyarrow
    import pyarrow.parquet

    for step, file in _spread(files, _STEPS):
        try:
            rows = pyarrow.parquet.ParquetFile(file).read().to_pylist()
        except (OSError, pyarrow.ArrowException):
            continue  # TRL writes in place, so the newest may be unfinished
        if rows:
            yield step, [_sample(row, _reward_columns(row)) for row in rows]


def _reward_columns(row: Json) -> Json:
    return {
        name: value for name, value in row.items() if isinstance(value, float) and name not in _NOT_REWARDS
    }


def _sample(row: Json, rewards: Any) -> Sample:
    values = {name: number(value) for name, value in rewards.items()} if isinstance(rewards, dict) else {}
    prompt, completion, source = (
        _shortened(_text(row.get(key))) for key in ("prompt", "completion", "source")
    )
    return Sample(prompt, completion, values, source)


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(each, dict) and "content" in each for each in value):
        if len(value) == 1:
            return _text(value[0]["content"])
        return "\n\n".join(f"{each.get('role')}: {_text(each['content'])}" for each in value)
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False, default=str)


def _shortened(text: str) -> str:
    """The answer is at the end, so the middle goes."""
    if len(text) <= _MAX_CHARS:
        return text
    half = _MAX_CHARS // 2
    return f"{text[:half]}\n\n[{len(text) - _MAX_CHARS:,} characters left out]\n\n{text[-half:]}"
