"""Gathers what the page shows about each run."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from pydantic import ValidationError

from grpo_api.base import Document
from grpo_api.errors import InputError
from grpo_api.findings import Finding
from grpo_api.goodput import Timesheet
from grpo_api.kinds import SWEEP
from grpo_api.status import Interruption, Status
from grpo_api.sweep import SweepStatus
from grpo_cli.report.samples import Group, read_samples
from grpo_trainer.health import History, diagnose, load_history
from grpo_trainer.health.folder import part_of, read_timesheet, whole_rows
from grpo_trainer.health.loading import find_source


class Start(Document):
    """A row of `attempts.jsonl`."""

    attempt: int
    time: datetime
    resumed_step: int | None = None
    previous: Interruption | None = None


@dataclass(frozen=True)
class Run:
    name: str
    place: int
    """Among the page's runs. It picks the colour."""
    history: History
    findings: list[Finding]
    status: Status | None
    starts: list[Start]
    samples: dict[int, list[Group]]
    timesheet: Timesheet | None = None


def _sweep(path: Path) -> SweepStatus | None:
    stored = part_of(path / "run.json")
    try:
        return SweepStatus.model_validate(stored.get("status", {})) if stored.get("kind") == SWEEP else None
    except ValidationError:
        return None


def read_sweeps(paths: Sequence[Path]) -> dict[str, SweepStatus]:
    return {path.resolve().name: sweep for path in paths if (sweep := _sweep(path))}


def _folders(path: Path) -> list[Path]:
    """Those of a sweep's runs, best first, or else the path itself."""
    if (sweep := _sweep(path)) is None:
        return [path]
    if found := [path / entry.run for entry in sweep.leaderboard if (path / entry.run).is_dir()]:
        return found
    raise InputError(f"{path}: no run of this sweep has started. Look again later.")


def read_runs(given: Sequence[Path]) -> list[Run]:
    paths = [folder for path in given for folder in _folders(path)]
    runs = [_read_run(path, place) for place, path in enumerate(paths)]
    uses = Counter(run.name for run in runs)
    return [
        run if uses[run.name] == 1 else replace(run, name=str(path))
        for run, path in zip(runs, paths, strict=True)
    ]


def _read_run(path: Path, place: int) -> Run:
    source = find_source(path)
    history = load_history(source)
    folder = (source if source.is_dir() else source.parent).resolve()
    if not source.is_dir():
        if source.name != "trainer_state.json":
            return Run(source.stem, place, history, diagnose(history), None, [], {})
        folder = folder.parent if folder.name.startswith("checkpoint-") else folder
        samples = {step: each for step, each in read_samples(folder).items() if step <= history.step}
        return Run(folder.name, place, history, diagnose(history), None, [], samples)
    metadata = part_of(folder / "spec.json", "metadata") or part_of(folder / "run.json", "metadata")
    name = str(metadata.get("name") or folder.name)
    stored = _status(folder), _starts(folder), read_samples(folder), read_timesheet(folder)
    return Run(name, place, history, diagnose(history), *stored)


def _status(folder: Path) -> Status | None:
    found = part_of(folder / "run.json", "status")
    try:
        return Status.model_validate(found) if found else None
    except ValidationError:
        return None


def _starts(folder: Path) -> list[Start]:
    starts = []
    for row in whole_rows(folder / "attempts.jsonl"):
        with contextlib.suppress(ValidationError):
            starts.append(Start.model_validate(row))
    return starts
