"""Builds a history from a run's folder, or from the state that TRL saves."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.kinds import SWEEP
from grpo_api.run_spec import RunSpec
from grpo_api.text import read_text
from grpo_trainer.health.folder import ScoreReader, part_of, read_spec, whole_rows
from grpo_trainer.health.history import History, number

_STATE = "trainer_state.json"
_METRICS = "metrics.jsonl"
_RUN_FILES = (_METRICS, "spec.json", "run.json", "progress.json", "attempts.jsonl")
_TRAINING_KEYS = frozenset(("loss", "reward", "grad_norm"))
_WHAT_TO_GIVE = f"Give a {_STATE}, a folder of TRL's with one, or a run's folder."


def load_history(path: Path) -> History:
    """Takes a trainer_state.json, a checkpoint, TRL's output folder, or a run's folder."""
    source = find_source(path)
    if not source.is_dir():
        return _from_state(source)
    formats.RUN_FOLDER.check_folder(source)
    formats.PROGRESS.check_folder(source)
    if part_of(source / "run.json").get("kind") == SWEEP:
        raise InputError(f"{source}: this is a sweep's folder. Name one of the runs inside it.")
    history = folder_history(source, read_spec(source))
    # A new run has no rows, or one that is torn. Whole lines with no step among them are something else.
    if not history.step and (file := source / _METRICS).exists() and read_text(file).count("\n") > 1:
        raise InputError(f"{file}: no line is UTF-8 JSON with a step and a loss or reward. {_WHAT_TO_GIVE}")
    history.scores = (reader := ScoreReader(source)).read()
    if reader.refusal:
        raise reader.refusal
    return history


def find_source(path: Path) -> Path:
    """The run's folder, or the state file, that `path` stands for."""
    try:
        if not path.is_dir():
            return path.parent if path.name in _RUN_FILES and path.exists() else path
        if any((path / name).exists() for name in _RUN_FILES) and not (path / _STATE).exists():
            return path
        states = [*path.glob(_STATE), *path.glob(f"checkpoint-*/{_STATE}")]
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if not states:
        raise InputError(f"{path}: this folder has no {_METRICS} and no {_STATE}. {_WHAT_TO_GIVE}")

    def step(state: Path) -> int:
        if state.parent == path:
            return _count(part_of(state).get("global_step")) or 0
        return _saved_step(state.parent)

    return max(states, key=step)


def _saved_step(checkpoint: Path) -> int:
    return int(re.sub("[^0-9]", "", checkpoint.name) or 0)


def _count(value: Any) -> int | None:
    return int(found) if 1 <= (found := number(value)) <= 2**53 else None


def _final_rows(rows: Iterable[Json]) -> list[tuple[int, Json]]:
    """The rows of training steps. Where a resumed run went back, its rows replace the earlier ones."""
    kept: list[tuple[int, Json]] = []
    for row in rows:
        if (step := _count(row.get("step"))) and not _TRAINING_KEYS.isdisjoint(row):
            while kept and kept[-1][0] >= step:
                kept.pop()
            kept.append((step, row))
    return kept


def _logged_rows(file: Path) -> Iterator[Json]:
    # Rows share their keys, or 100,000 of them would take several times the memory.
    keys: dict[str, str] = {}
    for row in whole_rows(file):
        yield {keys.setdefault(key, key): value for key, value in row.items()}


def folder_history(folder: Path, spec: RunSpec | None, before_step: int | None = None) -> History:
    """Everything but the scores."""
    total = _count(part_of(folder / "progress.json", "progress").get("totalSteps"))
    history = History(spec, total or (spec.training.max_steps if spec else None))
    for step, row in _final_rows(_logged_rows(folder / _METRICS)):
        if before_step is None or step < before_step:
            history.add(step, row)
    return history


def _is_number_or_null(value: Any) -> bool:
    return value is None or not math.isnan(number(value)) or str(value).lower() == "nan"


def _read_state(file: Path) -> Json:
    if not (text := read_text(file)).strip():
        raise InputError(f"{file}: the file is empty. {_WHAT_TO_GIVE}")
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{file}: not valid JSON ({error}). Give a {_STATE} as TRL wrote it; if this one was cut short, "
            "use an earlier checkpoint's."
        ) from None
    # People also save `trainer.state.log_history` by itself.
    state = {"log_history": state} if isinstance(state, list) else state
    if not (isinstance(state, dict) and isinstance(state.get("log_history"), list)):
        raise InputError(f"{file}: it has no list named log_history. {_WHAT_TO_GIVE}")
    for index, row in enumerate(state["log_history"]):
        if not (isinstance(row, dict) and number(row.get("step")) >= 0):
            raise InputError(f"{file}: log_history[{index}] is not an object with a step. {_WHAT_TO_GIVE}")
        for name in _TRAINING_KEYS & row.keys():
            if not _is_number_or_null(row[name]):
                raise InputError(
                    f"{file}: log_history[{index}].{name} is {row[name]!r:.40}. "
                    "Write a number such as 0.5, NaN or null."
                )
    return state


def _save_steps(file: Path, state: Json) -> int | None:
    """TRL records save_steps even when it saves by epoch, which an earlier checkpoint gives away."""
    folder, every = file.absolute().parent, _count(state.get("save_steps"))
    output = folder.parent if folder.name.startswith("checkpoint-") else folder
    saved = map(_saved_step, output.glob("checkpoint-*"))
    return None if any(0 < step < (_count(state.get("max_steps")) or 0) for step in saved) else every


def _from_state(file: Path) -> History:
    state = _read_state(file)
    rows = _final_rows(state["log_history"])
    # Some set-ups log null for what they do not measure, such as the KL with no reference model.
    measured = {"loss"}.union(key for _, row in rows for key, value in row.items() if value is not None)
    history = History(None, _count(state.get("max_steps")), _save_steps(file, state))
    for step, row in rows:
        history.add(step, {key: value for key, value in row.items() if key in measured})
    return history
