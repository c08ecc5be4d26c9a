"""The exports in a run's folder, and the record of all that there have been."""

import json
import shutil
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from grpo_api import formats
from grpo_api.contract import export_path
from grpo_trainer.storage.disk import by_step, remove, replace_text, sync

_LIBRARIES = ("grpo-operator", "trl", "transformers", "torch", "deepspeed", "peft", "vllm")


class ExportShelf:
    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / "exports"
        self._record, self._versions = root / "exported.json", root / "versions.json"

    def check_formats(self) -> None:
        """Refuses a run's folder, or an export in it, whose format is newer than this release's."""
        formats.RUN_FOLDER.check_folder(self._root)
        for path in by_step(self._folder).values():
            formats.EXPORT.check_folder(path)

    def present(self) -> list[int]:
        return list(by_step(self._folder))

    def ever(self) -> list[int]:
        """Returns every step that was ever exported, also those that have been removed."""
        recorded = json.loads(self._record.read_text()) if self._record.exists() else []
        return sorted({*recorded, *self.present()})

    def add(self, staged: Path, step: int) -> None:
        """Takes the export out of a checkpoint, if it still has one."""
        if staged.exists():
            # After a damaged checkpoint, steps are trained again whose exports may already be on the Hub.
            if step <= max(self.ever(), default=0):
                shutil.rmtree(staged)
                return
            self._folder.mkdir(exist_ok=True)
            staged.rename(self._root / export_path(step))
            sync(self._folder)
        replace_text(self._record, json.dumps(self.ever()))

    def prune(self, through: int, spared: Collection[int]) -> None:
        for leftover in self._folder.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)
        for step, path in by_step(self._folder).items():
            if step <= through and step not in spared:
                remove(path)

    def note_versions(self) -> None:
        """Records the libraries' versions for the model cards, which are written in another image."""
        found = {name: each.version for name in _LIBRARIES for each in metadata.distributions(name=name)}
        replace_text(self._versions, json.dumps(found))

    def versions(self) -> dict[str, str]:
        try:
            return TypeAdapter(dict[str, str]).validate_json(self._versions.read_bytes())
        except (FileNotFoundError, ValidationError):
            return {}
