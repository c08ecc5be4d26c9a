"""The record of which model, data and benchmarks a run has started with, in `pins/` of its folder."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import Field, ValidationError

from grpo_api.base import Document
from grpo_api.errors import InputError
from grpo_api.saved_work import has_saved

MODEL, DATASET = "model", "dataset"
_BENCHMARK = "benchmark-"
_READERS = 8
_MOST_NAMED = 5


class Pin(Document):
    """One input: a commit on the Hub, or the fingerprints of local files."""

    source: str
    """What the spec names."""
    commit: str | None = None
    path: str | None = None
    patterns: list[str] = Field([])
    """Which files count, if `path` is a folder."""
    files: dict[str, str] = Field({})
    """The SHA-256 of each file, by its name."""

    def has_contents_of(self, other: "Pin") -> bool:
        """Whether both pin the same contents, whatever their names and places."""
        return (self.commit, sorted(self.files.values())) == (other.commit, sorted(other.files.values()))


DataPins = dict[str, Pin | None]
"""The pins of a run's data sets, by the name of their source."""


def is_commit(revision: str | None) -> bool:
    """Whether the revision is a commit, and not a branch or a tag, which can move."""
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def dataset_pin(source: str) -> str:
    """The name of the pin of a source's data. A run's only source has an empty name."""
    return f"{DATASET}-{source}" if source else DATASET


def benchmark_pin(label: str) -> str:
    """The name of a benchmark's pin."""
    return _BENCHMARK + label


def read_pin(run_dir: Path, name: str) -> Pin | None:
    file = run_dir / f"pins/{name}.json"
    try:
        return Pin.model_validate_json(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValidationError:
        raise InputError(f"{file} is damaged. Restore it, or remove it to pin what is there now.") from None


def read_dataset_pins(run_dir: Path, sources: Iterable[str]) -> DataPins:
    return {source: read_pin(run_dir, dataset_pin(source)) for source in sources}


def write_pin(run_dir: Path, name: str, pin: Pin) -> None:
    (folder := run_dir / "pins").mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}"  # several benchmark Jobs may write at once
    with draft.open("w") as file:
        print(pin.model_dump_json(exclude_defaults=True, indent=2), file=file, flush=True)
        os.fsync(file.fileno())
    draft.replace(folder / f"{name}.json")


def _sha256(file: Path) -> str:
    try:
        with file.open("rb") as data:
            return hashlib.file_digest(data, "sha256").hexdigest()
    except PermissionError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}. Check its owner and mode.") from None


def fingerprints(path: Path, patterns: Sequence[str]) -> dict[str, str]:
    """Hashes a file, or the files in a folder that match a pattern and are not hidden."""
    if path.is_file():
        return {path.name: _sha256(path)}
    found = {file.relative_to(path) for pattern in patterns for file in path.glob(pattern) if file.is_file()}
    names = sorted(name for name in found if not any(part.startswith(".") for part in name.parts))
    with ThreadPoolExecutor(_READERS) as readers:
        return dict(zip(map(str, names), readers.map(_sha256, map(path.joinpath, names)), strict=True))


def is_binding(run_dir: Path, name: str) -> bool:
    """Whether stored work rests on the pin. Until then the input may be fixed, and is pinned anew."""
    if name.startswith(_BENCHMARK):
        return any(run_dir.glob(f"benchmarks/{name.removeprefix(_BENCHMARK)}/step-*/summary.json"))
    return has_saved(run_dir) or (name == MODEL and any(run_dir.glob("benchmarks/*/step-*/summary.json")))


def changes(old: Pin, new: Pin) -> str:
    """Says in words how two pins differ. The text is empty if they do not."""
    if old.commit != new.commit:
        before, now = (f"commit {pin.commit}" if pin.commit else "a local folder" for pin in (old, new))
        return f"it was {before}, and is {now}"
    found = [f"{name} is gone" for name in old.files if name not in new.files]
    for name, fingerprint in new.files.items():
        if fingerprint != old.files.get(name):
            found.append(f"{name} has other contents" if name in old.files else f"{name} is new")
    more = [f"and {len(found) - _MOST_NAMED} more"] if len(found) > _MOST_NAMED else []
    return ", ".join([*found[:_MOST_NAMED], *more])


def refusal(name: str, old: Pin, new: Pin) -> str:
    """The message for a changed input: what has changed, and what the user can do."""
    what = f"{old.source} has changed since the run started: {changes(old, new)}."
    if name.startswith(DATASET):
        field = "spec.dataset" if name == DATASET else f"spec.mixture, source {name.partition('-')[2]}"
        return (
            f"{field}: {what} Put it back as it was. Or start a new run with spec.resumeFrom, which "
            "goes on from this run's checkpoint, at the start of the new data."
        )
    if name == MODEL:
        return f"spec.model: {what} Put it back as it was, or start a new run."
    label = name.removeprefix(_BENCHMARK)
    return (
        f"benchmark {label}: {what} Its scores could not be compared. Put it back as it was, or score the "
        "exports on the new file with `grpo eval`."
    )


def check_files(run_dir: Path, work_dir: Path) -> None:
    """Refuses local inputs that have changed. Those that are gone are for whatever needs them to report."""
    for name in sorted(file.stem for file in run_dir.glob("pins/*.json")):
        old = read_pin(run_dir, name)
        if old and old.path and is_binding(run_dir, name):
            new = old.model_copy(
                update={"files": old.files | fingerprints(work_dir / old.path, old.patterns)}
            )
            if changes(old, new):
                raise InputError(f"{run_dir}: {refusal(name, old, new)}")
