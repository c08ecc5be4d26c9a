"""Keeps the records of a run, which are all its files but checkpoints and exports, equal in two places."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from grpo_trainer.storage.objects import index
from grpo_trainer.storage.objects.bucket import Bucket, Version, below, each
from grpo_trainer.storage.objects.errors import Conflict

Choice = Callable[[str], bool]
"""Takes the name of a record."""

_NO_RECORDS = {"checkpoints", "exports", "compiled", "exported.json", index.NAME}
# Each file in these has one writer, whose attempt, host or time is in its name.
_OF_ONE_WRITER = ("logs/", "tensorboard/", "wandb/")
# An object cannot be appended to, so a file that grows is sent again, the larger the more seldom.
_BYTES_A_SECOND = 100_000
_SMALL_FILES_AT_ONCE = 16


@dataclass(frozen=True)
class _Copy:
    """A file as it was when both places last had the same."""

    stamp: tuple[int, ...]
    version: Version | None
    due: float = 0


def _stamp(file: Path) -> tuple[int, ...]:
    found = file.stat()
    return found.st_size, found.st_mtime_ns, found.st_ino


def _is_record(name: str) -> bool:
    parts = name.split("/")
    return parts[0] not in _NO_RECORDS and not any(part.startswith(".") for part in parts)


class Mirror:
    def __init__(self, bucket: Bucket, root: Path) -> None:
        self._bucket, self._root = bucket, root
        self._copies: dict[str, _Copy] = {}
        self._lock = threading.Lock()

    def pull(self, wanted: Choice, folder: str = "") -> int:
        """Fetches the unseen records, of all or of one folder. Returns the number of objects listed."""

        def fetch(name: str) -> None:
            if found := self._bucket.read(name):
                file = below(self._root, name)
                file.parent.mkdir(parents=True, exist_ok=True)
                (draft := file.with_name(f".{file.name}.new")).write_bytes(found[0])
                self._copies[name] = _Copy(_stamp(draft.replace(file)), found[1])

        with self._lock:
            names = [f"{folder}/{name}" if folder else name for name in self._bucket.sizes(folder)]
            new = [name for name in names if _is_record(name) and wanted(name) and name not in self._copies]
            each(fetch, new, _SMALL_FILES_AT_ONCE)
        return len(names)

    def _local_names(self) -> Iterator[str]:
        for folder, folders, files in os.walk(self._root):
            inside = Path(folder).relative_to(self._root)
            folders[:] = [name for name in folders if _is_record(str(inside / name))]
            for name in (str(inside / name) for name in files):
                # A link could lead to /proc/self/environ.
                if _is_record(name) and name.isprintable() and not (self._root / name).is_symlink():
                    yield name

    def push(self, wanted: Choice, may_replace: Choice, *, is_urgent: bool = True) -> None:
        """Sends what has changed, and deletes what has gone.

        `may_replace` is asked after another writer's version has been seen, and only that one is replaced.
        """

        def send(name: str) -> None:
            old, file = self._copies.get(name), self._root / name
            with contextlib.suppress(FileNotFoundError):
                stamp = _stamp(file)
                if old and (stamp == old.stamp or not (is_urgent or time.monotonic() >= old.due)):
                    return
                version = None
                if name.startswith(_OF_ONE_WRITER):
                    self._bucket.upload(name, file)
                else:
                    version = self._write(name, file.read_bytes(), old.version if old else None, may_replace)
                self._copies[name] = _Copy(stamp, version, time.monotonic() + stamp[0] / _BYTES_A_SECOND)

        with self._lock:
            present = set(filter(wanted, self._local_names()))
            gone = [
                name
                for name in self._copies
                if wanted(name) and name not in present and not (self._root / name).exists()
            ]
            self._bucket.delete(filter(may_replace, gone))
            for name in gone:
                del self._copies[name]
            each(send, sorted(present))

    def _write(self, name: str, data: bytes, version: Version | None, may_replace: Choice) -> Version | None:
        while True:
            try:
                return self._bucket.write(name, data, replaces=version)
            except Conflict:
                version = self._bucket.version(name)
                if not may_replace(name):
                    return None
