"""One run's folder in the store, and the local folder in which a process sees it."""

import json
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from grpo_api.contract import export_path, step_folder
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.disk import by_step, replace_text
from grpo_trainer.storage.objects import index
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.bucket import Bucket, below, each
from grpo_trainer.storage.objects.index import Index, place
from grpo_trainer.storage.objects.mirror import Mirror
from grpo_trainer.storage.run_folder import MARKER_FILE, STORED_SIZES, Superseded

_ERASING = 10**9


def is_summary(name: str) -> bool:
    return name.startswith("benchmarks/") and name.endswith("/summary.json")


def is_pinning(name: str) -> bool:
    """Whether the record is a pin, or tells whether stored work rests on one."""
    return name.startswith("pins/") or name in ("format.json", "progress.json") or is_summary(name)


class RunStore:
    def __init__(self, url: str, root: Path, access: Access) -> None:
        self.bucket, self.root = Bucket(url, access), root
        self.records = Mirror(self.bucket, root)

    def index(self) -> Index:
        return index.read(self.bucket)[0]

    def check_owner(self, attempt: int, found: Index | None = None) -> None:
        if (owner := (found or self.index()).attempt) > attempt:
            raise Superseded(f"attempt {owner} has taken over {self.bucket.url}; attempt {attempt} stops")

    def change(self, attempt: int, edit: Callable[[Index], Index]) -> Index:
        """Changes the index, unless a newer attempt has taken over."""

        def as_owner(old: Index) -> Index:
            self.check_owner(attempt, old)
            if old.attempt == 0 and self.bucket.sizes("checkpoints"):  # they would pass for leftovers
                raise index.lost(self.bucket, "is missing")
            return edit(old.model_copy(update={"attempt": attempt}))

        changed = index.change(self.bucket, as_owner)
        self.bucket.is_proven = True
        return changed

    def pull_outline(self) -> Index:
        """Gives the local folder each checkpoint's marker, and what the store holds of its files."""
        found = self.index()

        def outline(step: int) -> None:
            stored = place("checkpoints", step, found.checkpoints[step])
            (folder := self.root / "checkpoints" / step_folder(step)).mkdir(parents=True, exist_ok=True)
            (folder / STORED_SIZES).write_text(json.dumps(self.bucket.sizes(stored)))
            if marker := self.bucket.read(f"{stored}/{MARKER_FILE}"):
                (folder / MARKER_FILE).write_bytes(marker[0])

        each(outline, found.checkpoints)
        self.note(found)
        return found

    def pull_for_choosing(self) -> None:
        """Fetches what another run needs to choose one of the checkpoints."""
        self.records.pull(lambda name: is_pinning(name) and not is_summary(name))
        if not self.pull_outline().attempt:
            message = (
                f"spec.resumeFrom: no run has started in {self.bucket.url}. Give its status.storage.url."
            )
            raise RunFailure("CheckpointNotFound", message)

    def note(self, found: Index) -> None:
        """Gives the local folder a folder for each checkpoint and export, which is all that most need."""
        for shelf, steps in (("checkpoints", found.checkpoints), ("exports", found.exports)):
            (self.root / shelf).mkdir(parents=True, exist_ok=True)
            for step in steps:
                (self.root / shelf / step_folder(step)).mkdir(exist_ok=True)
            for step, folder in by_step(self.root / shelf).items():
                if step not in steps:
                    shutil.rmtree(folder)
        replace_text(self.root / "exported.json", json.dumps(found.exported))

    def download(self, stored: str, sizes: Mapping[str, int], folder: Path, names: Iterable[str]) -> None:
        each(lambda name: self.bucket.download(f"{stored}/{name}", sizes[name], below(folder, name)), names)

    def fetch_export(self, step: int, folder: Path | None = None, *, with_weights: bool = True) -> None:
        """The folder appears whole. Without weights, their files have only their sizes and their headers."""
        if (export := self.index().exports.get(step)) is None:
            raise RunFailure("ExportNotFound", f"{self.bucket.url} has no export of step {step}.")
        folder = folder or self.root / export_path(step)
        stored, draft = place("exports", step, export.attempt), folder.with_name(f".{folder.name}.new")

        def fetch(name: str) -> None:
            is_head_enough = name.endswith(".safetensors") and not with_weights
            file = below(draft, name)
            self.bucket.download(f"{stored}/{name}", export.sizes[name], file, is_head_enough=is_head_enough)

        shutil.rmtree(draft, ignore_errors=True)
        try:
            each(fetch, export.sizes)
            draft.replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def clear_leftovers(self, found: Index) -> None:
        """Deletes what has been pruned, and what saves that were cut short have left."""
        names = [
            f"{shelf}/{name}" for shelf in ("checkpoints", "exports") for name in self.bucket.sizes(shelf)
        ]
        self.bucket.delete(found.leftovers(names))

    def prune_exports(self, through: int, spared: Collection[int]) -> Index:
        found = index.change(self.bucket, lambda old: old.without_exports(through, spared))
        self.clear_leftovers(found)
        return found

    def erase(self) -> int:
        """Shuts out any attempt that lingers, deletes the folder, and returns the number of its objects."""
        index.change(self.bucket, lambda old: Index(attempt=_ERASING) if old.attempt else old)
        names = self.bucket.sizes()
        self.bucket.delete(names.keys() - {index.NAME})
        self.bucket.delete([index.NAME])
        return len(names)
