"""Whether a run has ever saved, by what its folder holds. Its checkpoints may be gone since."""

import contextlib
import json
from pathlib import Path
from typing import Any

_SAVES = ("checkpoints/step-*", "checkpoints/damaged-*", "exports/step-*")


def _stored(file: Path) -> Any:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads(file.read_bytes())
    return None


def has_saved(run_dir: Path) -> bool:
    """Whether the run in this folder has ever saved.

    If it has, the folder's metrics, exports and scores are those of one training, and of no other.
    """
    report = _stored(run_dir / "progress.json")
    return (
        any(path for pattern in _SAVES for path in run_dir.glob(pattern))
        or bool(_stored(run_dir / "exported.json"))
        or (isinstance(report, dict) and bool(report.get("savedStep")))
    )
