"""Builds a history from a run's folder, from the state that TRL saves, or from a log of metrics."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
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
from grpo_trainer.health.log_lines import TRAINING_KEYS, count, other_kind, read_log, step_of
from grpo_trainer.storage.disk import by_step

_STATE = "trainer_state.json"
_METRICS = "metrics.jsonl"
_RUN_FILES = (_METRICS, "spec.json", "run.json", "progress.json", "attempts.jsonl")
_OTHER_LOGS = ("logging.jsonl", "trainer_log.jsonl")  # of ms-swift and LLaMA-Factory
_WHAT_TO_GIVE = (
    f"Give a run's folder, a {_STATE} or a folder with one, or TRL's metrics with a row on each line."
)
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_STATE_KEY = re.compile(r'^[ \t]*"log_history":', re.MULTILINE)
_MAX_FILE_MIB = 1024
_MOST_MEAN_LOSS = 30


def load_history(path: Path) -> History:
    """Reads a trainer_state.json, a checkpoint, TRL's output folder, a run's folder, or a log."""
    source = find_source(path)
    if not source.is_dir():
        return _from_file(source)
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
    """The run's folder, or the file, that `path` stands for."""
    try:
        if not path.is_dir():
            return path.parent if path.name in _RUN_FILES and path.exists() else path
        if any((path / name).exists() for name in _RUN_FILES) and not (path / _STATE).exists():
            return path
        states = [*path.glob(_STATE), *path.glob(f"checkpoint-*/{_STATE}")]
        log = next((path / name for name in _OTHER_LOGS if (path / name).exists()), None)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None
    if log and not states:
        return log
    if not states:
        raise InputError(f"{path}: this folder has no {_METRICS} and no {_STATE}. {_WHAT_TO_GIVE}")

    def step(state: Path) -> int:
        if state.parent == path:
            return count(part_of(state).get("global_step")) or 0
        return _saved_step(state.parent)

    return max(states, key=step)


def _saved_step(checkpoint: Path) -> int:
    return int(re.sub("[^0-9]", "", checkpoint.name) or 0)


def _final_rows(rows: Iterable[Json]) -> list[tuple[int, Json]]:
    """The rows of training steps. Where a resumed run went back, its rows replace the earlier ones."""
    kept: list[tuple[int, Json]] = []
    for row in rows:
        if (step := step_of(row)) and not TRAINING_KEYS.isdisjoint(row):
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
    """Reads the history in a run's folder, without the benchmark scores."""
    total = count(part_of(folder / "progress.json", "progress").get("totalSteps"))
    history = History(spec, total or (spec.training.max_steps if spec else None))
    for step, row in _final_rows(_logged_rows(folder / _METRICS)):
        if before_step is None or step < before_step:
            history.add(step, row)
    history.checkpoints = list(by_step(folder / "checkpoints"))
    return history


def _is_number_or_null(value: Any) -> bool:
    return value is None or not math.isnan(number(value)) or str(value).lower() == "nan"


def _check_numbers(row: Json, place: str) -> None:
    for name in TRAINING_KEYS & row.keys():
        if not _is_number_or_null(row[name]):
            raise InputError(f"{place}{name} is {row[name]!r:.40}. Write a number such as 0.5, NaN or null.")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _from_file(file: Path) -> History:
    if "tfevents" in file.name or file.suffix == ".wandb":
        raise InputError(f"{file}: this is a log of TensorBoard or W&B, which is not read. {_WHAT_TO_GIVE}")
    if os.path.isfile(file) and file.stat().st_size > _MAX_FILE_MIB * 2**20:  # noqa: PTH113 (it never raises)
        raise InputError(f"{file}: the file is over {_MAX_FILE_MIB} MiB, which is the limit. {_WHAT_TO_GIVE}")
    if not (text := read_text(file).strip()):
        raise InputError(f"{file}: the file is empty. {_WHAT_TO_GIVE}")
    try:
        state = json.loads(text)
    except (ValueError, RecursionError) as error:
        is_state = _STARTS_AS_JSON.match(text) or _STATE_KEY.search(text)
        if is_state and not _is_json(text.partition("\n")[0]):
            raise InputError(
                f"{file}: not valid JSON ({error}). Give a {_STATE} as TRL wrote it; if this one was cut "
                "short, use an earlier checkpoint's."
            ) from None
        return _from_lines(file, text)
    if isinstance(state, dict) and not TRAINING_KEYS.isdisjoint(state):
        return _from_lines(file, json.dumps(state))  # a log with one row so far
    # People also save `trainer.state.log_history` by itself.
    return _from_state(file, {"log_history": state} if isinstance(state, list) else state)


def _from_lines(file: Path, text: str) -> History:
    log = read_log(text)
    for line, row in log.rows:
        _check_numbers(row, f"{file}, line {line}: ")
    if not log.rows:
        kind = other_kind(text)
        cause = f"this is {kind}, which is not read" if kind else "no line has a loss, reward or grad_norm"
        raise InputError(f"{file}: {cause}. {_WHAT_TO_GIVE}")
    return _history_of((row for _, row in log.rows), log.total_steps, has_steps=log.has_steps)


def _saved_steps(file: Path) -> list[int]:
    """The steps of the checkpoints in the output folder that this state is part of."""
    folder = file.absolute().parent
    output = folder.parent if folder.name.startswith("checkpoint-") else folder
    return sorted(map(_saved_step, output.glob("checkpoint-*")))


def _save_steps(file: Path, state: Json) -> int | None:
    """TRL records save_steps even when it saves by epoch, which an earlier checkpoint gives away."""
    every, saved = count(state.get("save_steps")), _saved_steps(file)
    return None if any(0 < step < (count(state.get("max_steps")) or 0) for step in saved) else every


def _from_state(file: Path, state: Any) -> History:
    if not (isinstance(state, dict) and isinstance(state.get("log_history"), list)):
        raise InputError(f"{file}: it has no list named log_history. {_WHAT_TO_GIVE}")
    for index, row in enumerate(state["log_history"]):
        if not (isinstance(row, dict) and (step_of(row) or number(row.get("step")) >= 0)):
            raise InputError(f"{file}: log_history[{index}] is not an object with a step. {_WHAT_TO_GIVE}")
        _check_numbers(row, f"{file}: log_history[{index}].")
    history = _history_of(state["log_history"], count(state.get("max_steps")), _save_steps(file, state))
    history.checkpoints = _saved_steps(file) or None
    return history


def _is_summed_loss(rows: Sequence[Json]) -> bool:
    """Whether the log is of supervised training whose loss starts above any mean over tokens, and falls.

    Some trainers log the sum over tokens, or over micro-batches, which is hundreds in a sound run.
    """
    if any("reward" in row or "kl" in row for row in rows):
        return False
    losses = [number(row["loss"]) for row in rows if "loss" in row]
    first, last = losses[:3], losses[3:][-3:]
    return bool(last) and min(first) > _MOST_MEAN_LOSS and all(loss < min(first) for loss in last)


def _history_of(
    logged: Iterable[Json], total_steps: int | None, save_steps: int | None = None, *, has_steps: bool = True
) -> History:
    rows = _final_rows(logged)
    is_summed = _is_summed_loss([row for _, row in rows])
    history = History(None, total_steps, save_steps, has_steps=has_steps, is_summed_loss=is_summed)
    # Some set-ups log null for what they do not measure, such as the KL with no reference model.
    measured = {"loss"}.union(key for _, row in rows for key, value in row.items() if value is not None)
    for step, row in rows:
        history.add(step, {key: value for key, value in row.items() if key in measured})
    return history
