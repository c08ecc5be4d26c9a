"""Checks that the run's volumes can be written. On many shared volumes, fsGroup does nothing."""

import errno
import os
import stat
import tempfile
from pathlib import Path

from grpo_api import volumes
from grpo_api.preflight import Check
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.verdicts import Level, verdict


def check_writable(here: Surroundings) -> list[Check]:
    """Checks that the run's folder and the cache can be written.

    A cache that already holds the model can serve unwritten, so it gets only a warning.
    """
    return _probe(here.run_dir, "Error") or _probe(here.cache_dir, "Warning")


def _probe(wanted: Path | None, level: Level) -> list[Check]:
    """It really writes, since the server of a network volume has the last word."""
    if wanted is None:
        return []
    # Unlike Path.exists, this does not raise below a folder that may not be entered.
    folder = next(filter(os.path.exists, (wanted, *wanted.absolute().parents)))
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".probe-") as probe:
            Path(probe, "file").touch()
    except OSError as raised:
        if raised.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            return []  # a full volume is for the check of its size
        found = folder.stat()
        message = (
            f"User {os.geteuid()} cannot write {folder} ({raised.strerror}), which is "
            f"{stat.filemode(found.st_mode)} and belongs to {found.st_uid}:{found.st_gid}."
        )
        return [verdict("disk", level, volumes.NOT_WRITABLE, f"{message} {volumes.HOW_TO_MAKE_WRITABLE}")]
    return []
