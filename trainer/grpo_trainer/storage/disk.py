"""Changes to the run's folder that a kill at any moment leaves whole."""

import os
import shutil
from pathlib import Path


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_text(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text)
    sync(draft)
    draft.replace(path)


def remove(folder: Path) -> None:
    """Deletes a folder. It renames it first, so that a kill leaves nothing that looks whole."""
    shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))


def by_step(parent: Path) -> dict[int, Path]:
    found = {path.name.removeprefix("step-"): path for path in parent.glob("step-*")}
    return {int(step): found[step] for step in sorted(found) if step.isdigit()}
