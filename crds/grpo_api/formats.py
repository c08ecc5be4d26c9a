"""The version of everything that is stored or passed between releases, and the refusal of a newer one."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from grpo_api.errors import InputError


class NewerFormat(InputError):
    """Written by a later release. It is not damaged, so it must stay as it is."""

    reason = "NewerFormat"


@dataclass(frozen=True)
class Format:
    name: str
    version: int
    """The version that this release writes. It reads all up to this one."""
    files: tuple[str, ...] = ()
    """For a folder, the files in it that state its version."""

    def check(self, document: object, where: object) -> None:
        """Raises NewerFormat if the JSON, parsed or not, has a later version.

        A document with no version is of the first. Damage is for the caller to find.
        """
        if isinstance(document, str | bytes):
            with contextlib.suppress(ValueError, RecursionError):
                document = json.loads(document)
        if not isinstance(document, dict):
            return
        found = document.get("formatVersion")
        if isinstance(found, int) and found > self.version:
            raise NewerFormat(
                f"{where}: this {self.name} has format {found!r:.20}, and this release reads {self.version}. "
                "Upgrade grpo-operator, and any image that the run names."
            )

    def check_folder(self, folder: Path) -> None:
        for name in self.files:
            with contextlib.suppress(OSError):
                self.check((folder / name).read_bytes(), folder / name)

    def mark(self, folder: Path) -> None:
        """Writes the version into a folder that keeps it in a file of its own."""
        self.check_folder(folder)
        draft = folder / f".{self.files[0]}.new"
        draft.write_text(json.dumps({"formatVersion": self.version}) + "\n")
        draft.replace(folder / self.files[0])


RUN_FOLDER = Format("run folder", 1, ("format.json",))
STORE_INDEX = Format("index", 1)
CHECKPOINT = Format("checkpoint", 3, ("complete.json",))
EXPORT = Format("export", 1, ("grpo-export.json",))
PROGRESS = Format("progress document", 1, ("progress.json",))
POD_RESULT = Format("pod's result", 1)
BENCHMARK_RESULTS = Format("benchmark's result", 1, ("settings.json", "summary.json"))
TRACE = Format("trace", 1)
HUB_STAMP = Format("revision", 1)
