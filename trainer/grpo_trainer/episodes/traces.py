"""Episodes as JSON Lines, one to a line, and the traces of a run's batches."""

import gzip
import json
import math
import zlib
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.alias_generators import to_camel

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.redaction import known_secrets, without_values
from grpo_trainer.core.episode import Episode
from grpo_trainer.storage import trace_files

_LOWEST_LOGPROB = -9999.0  # as vLLM writes one that is not finite


def _as_json(value: Any, secrets: Collection[str]) -> Any:
    if is_dataclass(value):
        return {
            to_camel(field.name): _as_json(getattr(value, field.name), secrets) for field in fields(value)
        }
    if isinstance(value, array) and value.typecode == "f":
        return [round(number, 6) if math.isfinite(number) else _LOWEST_LOGPROB for number in value]
    if isinstance(value, array):
        return value.tolist()
    if isinstance(value, list):
        return [_as_json(item, secrets) for item in value]
    return without_values(value, secrets)


def row(episode: Episode) -> Json:
    return {
        "formatVersion": formats.TRACE.version,
        "reward": episode.reward,
        **_as_json(episode, known_secrets()),
    }


def read_episodes(path: Path) -> Iterator[Episode]:
    """Reads a file of traces, or the `episodes.jsonl` of a benchmark."""
    # A dataclass takes settings only from a type around it.
    adapter, number = TypeAdapter(list[Episode], config=ConfigDict(alias_generator=to_camel)), 0
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, text in enumerate(file, 1):
                if text.strip():
                    formats.TRACE.check(found := json.loads(text), f"{path}, line {number}")
                    yield from adapter.validate_python([found])
    except (OSError, EOFError, ValueError, zlib.error) as error:
        cause = "it is no episode" if isinstance(error, ValidationError) else error
        where = f"{path}, line {number}" if number else path
        raise InputError(f"{where}: {cause}. Give a run's folder, or a file of its traces.") from None


def keep(run_dir: Path, step: int, episodes: Iterable[Episode], *, newest: int) -> None:
    """Writes a batch's traces, and deletes all files but the `newest`.

    Files of later steps are from an attempt whose steps were lost, and go too.
    """
    path = trace_files.path_of(run_dir, step)
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(".draft.jsonl.gz")
    with gzip.open(draft, "wt", compresslevel=1) as file:
        file.writelines(f"{json.dumps(row(episode))}\n" for episode in episodes)
    draft.replace(path)
    files = trace_files.by_step(run_dir)
    for number in files.keys() - set([number for number in files if number <= step][-newest:]):
        files[number].unlink(missing_ok=True)
