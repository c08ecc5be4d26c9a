"""Reads a run's folder while it is being written: any file may be missing, or end in a torn line."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.benchmarks import Score
from grpo_api.contract import TIMESHEET_FILE
from grpo_api.errors import InputError
from grpo_api.goodput import Timesheet
from grpo_api.run import SPECS
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.text import read_text
from grpo_trainer.health.history import Scores


def whole_rows(file: Path) -> Iterator[Json]:
    """Yields the objects in a JSON Lines file, and skips torn lines.

    They can be anywhere, since an attempt that appends after a crash leaves one in the middle.
    """
    try:
        # As bytes, since a line can be torn in the middle of a character.
        with file.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict):
                        yield row
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}. Check the path.") from None


def part_of(file: Path, *keys: str) -> Json:
    """The object at this path in a JSON file, or an empty one."""
    try:
        found = json.loads(read_text(file))
    except (InputError, ValueError, RecursionError):
        return {}
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def read_spec(folder: Path) -> RunSpec | None:
    for name in ("spec.json", "run.json"):
        with contextlib.suppress(ValidationError):
            run = part_of(folder / name)
            return SPECS.get(str(run.get("kind")), GRPORunSpec).model_validate(run.get("spec"))
    return None


def read_timesheet(folder: Path) -> Timesheet | None:
    """None if it is damaged, or if the folder is of a release that kept none."""
    try:
        return Timesheet.model_validate(part_of(folder / TIMESHEET_FILE))
    except ValidationError:
        return None


def _names(folder: Path) -> set[str]:
    try:
        return set(os.listdir(folder))  # noqa: PTH208 (at every step, and several times faster than iterdir)
    except OSError:
        return set()


class ScoreReader:
    """Collects a run's benchmark scores. It reads each summary once, so it can be asked at every step."""

    def __init__(self, folder: Path) -> None:
        self._root = folder / "benchmarks"
        self._done: dict[str, set[str]] = {}
        self._scores: dict[str, dict[int, Score]] = {}
        self.refusal: formats.NewerFormat | None = None
        """Why a summary was left out, if one was. It is no reason to end training."""

    def read(self) -> Scores:
        for label in _names(self._root):
            done, new = self._done.setdefault(label, set()), {}
            for name in _names(self._root / label) - done:
                if (step := name.removeprefix("step-")).isdecimal():
                    with contextlib.suppress(OSError, ValidationError):
                        summary = (self._root / label / name / "summary.json").read_bytes()
                        try:
                            formats.BENCHMARK_RESULTS.check(summary, self._root / label / name)
                            new[int(step)] = Score.model_validate_json(summary)
                        except formats.NewerFormat as error:
                            self.refusal = error
                        done.add(name)
            if new:
                self._scores[label] = dict(sorted((self._scores.get(label, {}) | new).items()))
        return dict(sorted(self._scores.items()))
