"""Picks a few groups of completions from the start, the middle and the end of a run."""

import importlib.util
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from grpo_api.base import Json
from grpo_trainer.core.spacing import evenly_spaced
from grpo_trainer.health.folder import whole_rows
from grpo_trainer.health.history import number
from grpo_trainer.health.log_lines import count

_STEPS = 4
_GROUPS_OF_A_SOURCE = 3
_PER_GROUP = 8
_MAX_CHARS = 6000
_NOT_REWARDS = ("step", "advantage")


@dataclass(frozen=True)
class Sample:
    prompt: str
    completion: str
    rewards: dict[str, float]
    total: float | None = None
    """The weighted sum. None if it was not recorded, and NaN if the completion got no reward."""
    advantages: tuple[float, ...] = ()
    """Its one advantage, or the least and the greatest of its turns', or nothing."""
    tokens: int | None = None
    turns: int = 1
    is_cut: bool = False
    ending: str = ""

    @property
    def merit(self) -> float:
        """What orders a group. Logs without totals have no weights either, which an advantage allows for."""
        if self.total is not None:
            return self.total if math.isfinite(self.total) else -math.inf
        return self.advantages[0] if self.advantages else sum(filter(math.isfinite, self.rewards.values()))


@dataclass(frozen=True)
class Group:
    """Completions of one prompt, best first."""

    samples: list[Sample]
    size: int
    """How many it is known to have had."""
    source: str = ""
    """Its name, in a mixture."""

    @property
    def rewards_differ(self) -> bool:
        return self.samples[0].merit != self.samples[-1].merit


def read_samples(folder: Path) -> dict[int, list[Group]]:
    """Returns a few groups of each source by step. Those whose rewards differ are taken first."""
    by_step: dict[int, list[Json]] = {}
    for row in whole_rows(folder / "samples.jsonl"):
        if isinstance(step := row.get("step"), int):
            by_step.setdefault(step, []).append(row)
    by_step = by_step or dict(_from_parquet(folder / "completions"))

    def some(groups: Sequence[Group]) -> Iterator[Group]:
        for source in dict.fromkeys(group.source for group in groups):
            own = (group for group in groups if group.source == source)
            yield from sorted(own, key=lambda group: not group.rewards_differ)[:_GROUPS_OF_A_SOURCE]

    return {step: list(some(list(_groups(by_step[step])))) for step in evenly_spaced(sorted(by_step), _STEPS)}


def _groups(rows: Sequence[Json]) -> Iterator[Group]:
    """TRL and release 0.1.0 number no groups, but write the rows of a prompt one after the other."""
    for (source, _), own in groupby(
        rows, lambda row: (row.get("source"), row.get("group", row.get("prompt")))
    ):
        members = list(own)
        ranked = sorted(map(_sample, members), key=lambda sample: sample.merit, reverse=True)
        size = max(count(members[0].get("groupSize")) or 0, len(members))
        yield Group(evenly_spaced(ranked, _PER_GROUP), size, _shortened(_text(source)))


def _from_parquet(folder: Path) -> Iterator[tuple[int, list[Json]]]:
    ends = {file: file.stem.rpartition("_")[2] for file in folder.glob("*.parquet")}
    files = sorted((int(end), file) for file, end in ends.items() if end.isdecimal())
    if not files or importlib.util.find_spec("pyarrow") is None:
        return
    import pyarrow
    import pyarrow.parquet

    for step, file in evenly_spaced(files, _STEPS):
        try:
            rows = pyarrow.parquet.ParquetFile(file).read().to_pylist()
        except (OSError, pyarrow.ArrowException):
            continue  # TRL writes in place, so the newest may be unfinished
        if rows:
            yield step, list(map(_as_sample_row, rows))


def _as_sample_row(row: Json) -> Json:
    """A user's reward can log a column of any name, so only TRL's own keep their meaning."""
    rewards = {
        name: value for name, value in row.items() if isinstance(value, float) and name not in _NOT_REWARDS
    }
    return {key: row.get(key) for key in ("source", "prompt", "completion", "advantage")} | {
        "rewards": rewards
    }


def _sample(row: Json) -> Sample:
    rewards, ends = row.get("rewards"), row.get("advantageRange")
    advantages = map(number, ends[:2] if isinstance(ends, list) else [row.get("advantage")])
    return Sample(
        prompt=_shortened(_text(row.get("prompt"))),
        completion=_shortened(_text(row.get("completion"))),
        rewards={name: number(value) for name, value in rewards.items()} if isinstance(rewards, dict) else {},
        total=number(row["total"]) if "total" in row else None,
        advantages=tuple(filter(math.isfinite, advantages)),
        tokens=count(row.get("tokens")),
        turns=count(row.get("turns")) or 1,
        is_cut=row.get("cutOff") is True,
        ending=_shortened(_text(row.get("ending"))),
    )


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
