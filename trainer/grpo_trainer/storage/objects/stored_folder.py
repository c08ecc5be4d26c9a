"""The run's folder as the trainer uses it, when its checkpoints and exports are in object storage."""

import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from grpo_api import formats
from grpo_api.contract import step_folder
from grpo_api.errors import Outage
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.objects.bucket import each
from grpo_trainer.storage.objects.index import Export, Index, place
from grpo_trainer.storage.objects.run_store import RunStore, is_summary
from grpo_trainer.storage.run_folder import (
    MARKER_FILE,
    STAGED_EXPORT,
    Checkpoint,
    Marker,
    RunFolder,
    Superseded,
    is_exported,
)

# The benchmarks' records grow with the run, so they are listed the more seldom the more they are.
_NAMES_A_SECOND = 10


def _is_needed_to_resume(name: str) -> bool:
    return "/" not in name or name.startswith(("pins/", "traces/")) or is_summary(name)


def _is_trainers(name: str) -> bool:
    return not name.startswith("benchmarks/")


class StoredFolder(RunFolder):
    """`root` is the pod's own. On rank 0 it has the records, and an outline of the saves."""

    def __init__(self, store: RunStore, attempt: int, spec: RunSpec, resumed: RunStore | None = None) -> None:
        """`resumed` is the run that spec.resumeFrom names, if that is in a store too."""
        super().__init__(store.root, attempt, spec)
        self._store, self._resumed = store, resumed
        self._fetched = store.root / ".resumed"
        self._is_superseded = threading.Event()
        self._scores_due = 0.0

    def claim(self) -> None:
        """For rank 0, before anything reads the folder: shuts out older attempts, and fetches the records."""
        self._change(lambda found: found)
        self._store.records.pull(_is_needed_to_resume)
        self._store.pull_outline()

    def exchange_records(self, *, is_urgent: bool = True) -> None:
        """For rank 0: sends its records, and fetches new scores for the diagnosis."""
        self._confirm_ownership()
        self._store.records.push(_is_trainers, self._confirm_ownership, is_urgent=is_urgent)
        if self._spec.benchmarks and time.monotonic() >= self._scores_due:
            listed = self._store.records.pull(is_summary, "benchmarks")
            self._scores_due = time.monotonic() + listed / _NAMES_A_SECOND

    def _confirm_ownership(self, _name: str = "") -> bool:
        try:
            self._store.check_owner(self.attempt)
        except Superseded:
            self._is_superseded.set()
            raise
        return True

    def _check_ownership(self) -> None:
        """Asks nothing of the store, so that a step goes on while that is down."""
        if self._is_superseded.is_set():
            self._confirm_ownership()

    def _change(self, edit: Callable[[Index], Index]) -> Index:
        return self._store.change(self.attempt, edit)

    def take_over(self) -> Checkpoint | None:
        self.check_formats()
        formats.RUN_FOLDER.mark(self.root)
        checkpoint = self._newest_whole()
        self._forget_steps_after(checkpoint.step if checkpoint else 0)
        self.exchange_records()
        self._store.clear_leftovers(self._change(lambda found: found))
        return checkpoint

    def _nothing_to_resume(self, damaged: list[Path]) -> RunFailure:
        failure = super()._nothing_to_resume(damaged)
        message = str(failure).replace(str(self.root), self._store.bucket.url)
        how = " `grpo fetch` makes a folder of that export." if self.exports.present() else ""
        return RunFailure(failure.reason, message + how)

    def _set_aside(self, step: int, checkpoint: Path) -> None:
        self._store.note(self._change(lambda found: found.with_damaged(step)))

    def local_copy(
        self, checkpoint: Checkpoint, later: Callable[[str], bool] = lambda _: False
    ) -> Checkpoint:
        store = self._resumed if checkpoint.is_foreign else self._store
        if store is None:
            return super().local_copy(checkpoint, later)
        step = checkpoint.step
        stored = place("checkpoints", step, store.index().checkpoints.get(step, 0))
        if (marker := store.bucket.read(f"{stored}/{MARKER_FILE}")) is None:
            raise Outage(f"{store.bucket.url}: the checkpoint of step {step} has just been removed.")
        sizes, path = (
            Marker.model_validate_json(marker[0], extra="ignore").sizes,
            self._fetched / step_folder(step),
        )
        download = partial(store.download, stored, {**sizes, MARKER_FILE: len(marker[0])}, path)
        download([MARKER_FILE, *(name for name in sizes if not later(name))])
        return replace(checkpoint, path=path, sizes=sizes, download=download)

    def hand_over(self, staged: Path, step: int, names: Iterable[str]) -> dict[str, int]:
        """Uploads the files, and frees their room on the pod's disk."""
        shutil.rmtree(self._fetched, ignore_errors=True)

        def upload(name: str) -> tuple[str, int]:
            shelf = "exports" if is_exported(name) else "checkpoints"
            stored = f"{place(shelf, step, self.attempt)}/{name.removeprefix(f'{STAGED_EXPORT}/')}"
            size = self._store.bucket.upload(stored, staged / name)
            (staged / name).unlink()
            self.on_file()
            return name, size

        return dict(each(upload, names))

    def _make_newest(self, staged: Path, step: int, sizes: Mapping[str, int], spared: int | None) -> None:
        keep = self._spec.checkpoints.keep
        exported = {name.partition("/")[2]: size for name, size in sizes.items() if is_exported(name)}

        def saved(old: Index) -> Index:
            new = old.with_save(step, Export(attempt=self.attempt, sizes=exported) if exported else None)
            new = new.with_checkpoints([*sorted(new.checkpoints)[-keep:], spared or step])
            return new if self._spec.has_side_jobs else new.without_exports(step, sorted(new.exports)[-keep:])

        self.exchange_records()  # a run that resumes here must find the metrics and the pins of all its steps
        found = self._change(saved)
        self._store.note(found)
        self._store.clear_leftovers(found)
        shutil.rmtree(staged, ignore_errors=True)
