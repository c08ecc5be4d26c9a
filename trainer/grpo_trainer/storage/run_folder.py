"""The run's folder: checkpoints that appear whole or not at all, exports, and the log of metrics."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from grpo_api import formats
from grpo_api.base import Document, Json
from grpo_api.contract import export_path, step_folder
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.reports import ProgressReport
from grpo_api.run import changed_fixed_fields
from grpo_api.run_spec import RunSpec
from grpo_api.saved_work import has_saved
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.numbers import is_finite
from grpo_trainer.storage import trace_files
from grpo_trainer.storage.disk import by_step, remove, replace_text, sync
from grpo_trainer.storage.export_shelf import ExportShelf

logger = logging.getLogger(__name__)

(MARKER_FILE,) = formats.CHECKPOINT.files
_METRICS = "metrics.jsonl"
STAGED_EXPORT = "export"
STORED_SIZES = ".stored.json"
"""In the outline of a checkpoint that is in object storage: the sizes of the files that are there."""
_SAVES_OF_ROOM = 2


class Superseded(Exception):
    """A newer attempt owns the folder."""


class Marker(Document):
    """Written last into a checkpoint."""

    format_version: int = formats.CHECKPOINT.version
    step: int
    total_steps: int
    sizes: dict[str, int]
    kind: str = "GRPORun"
    spec: Json
    data_start_step: int = 0

    def spec_like(self, other: RunSpec) -> RunSpec | None:
        """None if it is of another kind."""
        return type(other).model_validate(self.spec, extra="ignore") if self.kind == other.kind else None


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    total_steps: int
    is_foreign: bool = False
    """Of the run that spec.resumeFrom names."""
    data_start_step: int = 0
    """The steps that were taken on other data, before a run with spec.resumeFrom began with this."""
    sizes: Mapping[str, int] = field(default_factory=dict, compare=False)
    """Of all its files, once `RunFolder.local_copy` has made it readable."""
    download: Callable[[Iterable[str]], None] | None = field(default=None, compare=False)

    def fetch(self, names: Iterable[str]) -> None:
        """Makes these files readable below `path`, if `RunFolder.local_copy` has left them for later."""
        if self.download:
            self.download(names)


def is_exported(name: str) -> bool:
    """Whether a file of a save belongs to its export."""
    return name.startswith(f"{STAGED_EXPORT}/")


def read_marker(checkpoint: Path) -> Marker:
    return Marker.model_validate_json((checkpoint / MARKER_FILE).read_bytes(), extra="ignore")


def _damage(checkpoint: Path) -> str | None:
    """What is wrong with the checkpoint, if anything is."""
    outline = checkpoint / STORED_SIZES
    stored = json.loads(outline.read_bytes()) if outline.exists() else {}
    try:
        for name, size in read_marker(checkpoint).sizes.items():
            if (found := stored[name] if name in stored else (checkpoint / name).stat().st_size) != size:
                return f"{name} has {found:,} bytes, not {size:,}"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except ValidationError:
        return f"{MARKER_FILE} cannot be read"
    return None


def whole_marker(checkpoint: Path) -> Marker | None:
    """None if the checkpoint is damaged. One of a newer format is refused."""
    formats.CHECKPOINT.check_folder(checkpoint)
    return None if _damage(checkpoint) else read_marker(checkpoint)


class RunFolder:
    """Rank 0 alone changes the folder. Other ranks only hand over their files from `staging`."""

    def __init__(self, root: Path, attempt: int, spec: RunSpec) -> None:
        self.root = root
        self._spec = spec
        self.attempt = attempt
        self._checkpoints = root / "checkpoints"
        self.exports = ExportShelf(root)
        self.staging = self._checkpoints / f".attempt-{attempt}"
        self.on_file: Callable[[], None] = lambda: None
        """It is called, from any thread, for each file that has been handed over."""

    def take_over(self) -> Checkpoint | None:
        """Shuts out older attempts, clears what they left half done, and finds where to resume."""
        self.check_formats()
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        self._check_ownership()
        try:
            replace_text(self.root / "attempt", str(self.attempt))
        except OSError:  # a save that was cut short may be what fills the volume
            self._clear_leftovers()
            replace_text(self.root / "attempt", str(self.attempt))
        self._clear_leftovers()
        formats.RUN_FOLDER.mark(self.root)
        checkpoint = self._newest_whole()
        if checkpoint:
            self.exports.add(checkpoint.path / STAGED_EXPORT, checkpoint.step)
        self._forget_steps_after(checkpoint.step if checkpoint else 0)
        return checkpoint

    def check_formats(self) -> None:
        """Of all that an attempt would resume from, replace or prune."""
        formats.PROGRESS.check_folder(self.root)
        self.exports.check_formats()
        for path in by_step(self._checkpoints).values():
            formats.CHECKPOINT.check_folder(path)
        for file in trace_files.by_step(self.root).values():
            trace_files.check_format(file)

    def _clear_leftovers(self) -> None:
        for leftover in self._checkpoints.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _check_ownership(self) -> None:
        file = self.root / "attempt"
        if file.exists() and (owner := int(file.read_text() or 0)) > self.attempt:
            raise Superseded(f"attempt {owner} has taken over {self.root}; attempt {self.attempt} stops")

    def _newest_whole(self) -> Checkpoint | None:
        """None only for a run that has never saved."""
        damaged: dict[int, Path] = {}
        for step, path in reversed(by_step(self._checkpoints).items()):
            if marker := whole_marker(path):
                self._check_spec(marker, path)
                for number, each in damaged.items():
                    logger.warning("%s is damaged; it is set aside, and %s is used", each, path.name)
                    self._set_aside(number, each)
                return Checkpoint(
                    path, marker.step, marker.total_steps, data_start_step=marker.data_start_step
                )
            damaged[step] = path
        if has_saved(self.root):
            raise self._nothing_to_resume(list(damaged.values()))
        return None

    def _set_aside(self, step: int, checkpoint: Path) -> None:
        checkpoint.rename(checkpoint.with_name(f"damaged-{self.attempt}-{checkpoint.name}"))

    def _nothing_to_resume(self, damaged: list[Path]) -> RunFailure:
        """To start again would empty the history, and leave the old exports and scores as the new ones."""
        if damaged:
            details = "; ".join(f"{path.name}: {_damage(path)}" for path in damaged[:3])
            reason, cause = (
                "CheckpointDamaged",
                f"Every checkpoint in {self._checkpoints} is damaged ({details}).",
            )
        else:
            reason, cause = (
                "CheckpointNotFound",
                f"The run has saved, but {self._checkpoints} has no checkpoint.",
            )
        exports = self.exports.present()
        weights = f", with {self.root / export_path(exports[-1])} as its spec.model.name" if exports else ""
        return RunFailure(
            reason,
            f"{cause} Its metrics, exports and scores are left as they are. Restore a checkpoint from a "
            f"backup and go on from it, or start a new run{weights}.",
        )

    def _check_spec(self, marker: Marker, path: Path) -> None:
        # The API server refuses such a change, but only once the operator has seen training start.
        if (saved := marker.spec_like(self._spec)) is None:
            raise RunFailure("InvalidSpec", f"{path} was saved by a {marker.kind}. Start a new run.")
        if problems := changed_fixed_fields(saved, self._spec):
            fields = ", ".join(problem.field for problem in problems)
            raise RunFailure("InvalidSpec", f"{fields} changed after {path} was saved. Start a new run.")

    def checkpoint_steps(self) -> list[int]:
        return list(by_step(self._checkpoints))

    def local_copy(
        self, checkpoint: Checkpoint, later: Callable[[str], bool] = lambda _: False
    ) -> Checkpoint:
        """The checkpoint as this rank reads it. Files whose names are for `later` need its `fetch` first."""
        return replace(checkpoint, sizes=read_marker(checkpoint.path).sizes)

    def hand_over(self, staged: Path, step: int, names: Iterable[str]) -> dict[str, int]:
        """Makes finished files of a save durable, and returns their sizes. Any rank may call it."""
        sizes = {}
        for name in names:
            found = (staged / name).stat()
            # safetensors writes files that only their owner can read. Other pods read them through the group.
            (staged / name).chmod(found.st_mode | 0o040)
            sync(staged / name)
            sizes[name] = found.st_size
            self.on_file()
        return sizes

    def commit(
        self,
        staged: Path,
        step: int,
        total_steps: int,
        sizes: Mapping[str, int] | None = None,
        *,
        data_start_step: int = 0,
        spared: int | None = None,
    ) -> None:
        """Makes a finished save, with any export inside it, the newest checkpoint. Then prunes.

        `sizes` are of the files that ranks have handed over. The others in `staged` are handed over here.
        The checkpoint of step `spared` stays however old it is, while the volume has room.
        """
        if (staged / STAGED_EXPORT).exists():
            formats.EXPORT.mark(staged / STAGED_EXPORT)
        names = {str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()}
        sizes = {**(sizes or {}), **self.hand_over(staged, step, sorted(names - set(sizes or ())))}
        marker = Marker(
            step=step,
            total_steps=total_steps,
            sizes={name: size for name, size in sizes.items() if not is_exported(name)},
            kind=self._spec.kind,
            spec=without_literal_secrets(self._spec.to_json()),
            data_start_step=data_start_step,
        )
        (staged / MARKER_FILE).write_text(marker.model_dump_json(exclude_none=True))
        self.hand_over(staged, step, [MARKER_FILE])
        self._make_newest(staged, step, sizes, spared)

    def _make_newest(self, staged: Path, step: int, sizes: Mapping[str, int], spared: int | None) -> None:
        self._check_ownership()
        final = staged.rename(self._checkpoints / step_folder(step))
        sync(self._checkpoints)
        self.exports.add(final / STAGED_EXPORT, step)
        self._prune(step, spared, sum(sizes.values()))

    def _prune(self, newest: int, spared: int | None, save_bytes: int) -> None:
        keep = self._spec.checkpoints.keep
        older = dict(list(by_step(self._checkpoints).items())[:-keep])
        for step, path in older.items():
            if step != spared:
                remove(path)
        if not self._spec.has_side_jobs:
            self.exports.prune(through=newest, spared=self.exports.present()[-keep:])
        if spared in older and shutil.disk_usage(self.root).free < _SAVES_OF_ROOM * save_bytes:
            logger.warning("%s, from near the reward's peak, is removed for lack of room", older[spared])
            remove(older[spared])

    def append(self, name: str, row: Mapping[str, Any]) -> None:
        self._check_ownership()
        with (self.root / name).open("a") as file:
            file.write(json.dumps(row) + "\n")

    def log_metrics(self, step: int, logs: Mapping[str, Any]) -> None:
        self.append(
            _METRICS, {"step": step} | {k: value if is_finite(value) else None for k, value in logs.items()}
        )

    def metrics(self) -> Iterator[dict[str, Any]]:
        return self._rows(_METRICS)

    def _rows(self, name: str) -> Iterator[dict[str, Any]]:
        if (self.root / name).exists():
            with (self.root / name).open(errors="replace") as file:
                for line in file:
                    with contextlib.suppress(ValueError):  # torn by a kill or a full volume
                        yield json.loads(line)

    def _forget_steps_after(self, step: int) -> None:
        for name in (_METRICS, "samples.jsonl"):
            kept = "".join(json.dumps(row) + "\n" for row in self._rows(name) if row["step"] <= step)
            replace_text(self.root / name, kept)

    def keep_report(self, report: ProgressReport) -> None:
        self.keep("progress.json", report)

    def keep(self, name: str, document: Document) -> None:
        self._check_ownership()
        replace_text(self.root / name, document.model_dump_json(exclude_none=True))
