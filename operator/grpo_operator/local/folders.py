"""The folder of a run or a sweep on this machine: its object, its lock, and the run that it builds on."""

import contextlib
import fcntl
import json
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.contract import TIMESHEET_FILE
from grpo_api.errors import InputError
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.run import Resource, Run
from grpo_api.validation import parse_object
from grpo_api.yaml_files import read_documents
from grpo_operator import origin
from grpo_operator.causes import Cause

RUN_FILE = "run.json"
_RESULTS = (
    *("spec.json", "progress.json", "attempts.jsonl", "metrics.jsonl", "samples.jsonl", TIMESHEET_FILE),
    *("benchmarks", "completions", "pins", "tensorboard", "traces"),
)


def save_run(run_dir: Path, run: Json) -> None:
    draft = run_dir / f".{RUN_FILE}.new"
    draft.write_text(json.dumps(without_literal_secrets(run), indent=2) + "\n")
    draft.replace(run_dir / RUN_FILE)
    if not (run_dir / formats.RUN_FOLDER.files[0]).exists():
        formats.RUN_FOLDER.mark(run_dir)


def load_object(run_dir: Path) -> Resource:
    formats.RUN_FOLDER.check_folder(run_dir)
    file = run_dir / RUN_FILE
    if not file.is_file():
        raise InputError(f"{run_dir}: this is not a run's folder, as it has no {RUN_FILE}.")
    documents = read_documents(file)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{file}: this is not a run. Choose another folder.")
    return parse_object(documents[0], str(file))


def load_run(run_dir: Path) -> Run:
    if not isinstance(found := load_object(run_dir), Run):
        raise InputError(f"{run_dir}: this is a sweep's folder. Name one of the runs inside it.")
    return found


def earlier(run_dir: Path, new: Resource) -> Resource | None:
    """What the folder holds from an earlier start of the same run or sweep."""
    if not (run_dir / RUN_FILE).exists():
        return None
    old = load_object(run_dir)
    if (old.kind, old.metadata.name) != (new.kind, new.metadata.name):
        raise InputError(f"--dir: {run_dir} holds the {old.kind} {old.metadata.name}. Choose another folder.")
    return old


def kept_benchmarks(run_dir: Path, wanted: list[Json]) -> list[Json]:
    """Those that the run was made with. `wanted` serves if it is the same, since it alone has the secrets."""
    stored: list[Json] = load_object(run_dir).to_json()["spec"]["benchmarks"]
    return wanted if without_literal_secrets({"benchmarks": wanted}) == {"benchmarks": stored} else stored


def set_results_aside(run_dir: Path, old: Resource) -> Path | None:
    """For a run that starts over with another spec before it has saved. Returns where they now are."""
    found = [run_dir / name for name in _RESULTS if (run_dir / name).exists()]
    aside = run_dir / "earlier" / f"spec-{old.metadata.generation}"
    for path in found:
        aside.mkdir(parents=True, exist_ok=True)
        path.rename(aside / path.name)
    return aside if found else None


def identity(old: Resource | None, *, is_changed: bool) -> Json:
    """What the API server would put into the metadata on apply."""
    if old is None:
        created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {"uid": str(uuid.uuid4()), "generation": 1, "creation_timestamp": created}
    kept = old.metadata.model_dump(include={"uid", "creation_timestamp"}, by_alias=False)
    return kept | {"generation": old.metadata.generation + is_changed}


def source_of(run: Run, shelf: Path) -> tuple[Json, Path | None] | None:
    """The run that spec.model.fromRun names, which has its folder in `shelf`, and the export.

    There is none if it is in object storage, or if the best of that run is the named model that it started
    from.
    """
    if (wanted := run.spec.model.from_run) is None:
        return None
    folder = shelf / wanted.name
    source = load_object(folder) if (folder / RUN_FILE).exists() else None
    if source is None or source.kind != wanted.kind:
        raise InputError(
            f"spec.model.fromRun: {folder} holds no {wanted.kind}. Run that first, with this folder as its "
            "--dir, or put both runs in one file."
        )
    if isinstance(found := origin.choose(run.spec.model, source.to_json()), Cause):
        raise InputError(f"{folder}: {found.message}")
    if obstacle := origin.out_of_reach(run.spec, found):
        raise InputError(obstacle.message)
    if found.url:
        return source.to_json(), None
    if found.step == 0:
        assert isinstance(source, Run)
        return source.to_json(), (source_of(source, shelf) or (None, None))[1]
    assert found.path
    return source.to_json(), (folder / found.path.partition("/")[2]).absolute()


@contextlib.contextmanager
def taken(run_dir: Path) -> Iterator[int]:
    formats.RUN_FOLDER.check_folder(run_dir)
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        if not (run_dir / RUN_FILE).exists() and any(not p.name.startswith(".") for p in run_dir.iterdir()):
            raise InputError(f"--dir: {run_dir} holds other files. Choose a new or empty folder.")
        lock = (run_dir / ".lock").open("w")
    except OSError as error:
        raise InputError(f"--dir: {run_dir} cannot be written: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"--dir: another `grpo run` is using {run_dir}. Stop it, or choose another."
            ) from None
        yield lock.fileno()
