"""Measures what a session keeps on disk, and removes what is too much."""

import contextlib
import errno
import itertools
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from .folder import Folder, refusal, remove
from .messages import MAX_DEPTH, MAX_ENTRIES

_BLOCK_BYTES = 512
# With a name added, such a path still fits in the longest that the kernel takes.
_LONGEST_FOLDER = 3800


class Entry(NamedTuple):
    path: str
    size: int
    changed_at: float


class Disk:
    def __init__(self, folder: Folder, limit: int) -> None:
        self._folder = folder
        self._limit = limit
        self._bytes = self._entries = 0

    def is_over(self, unlinked_bytes: int) -> bool:
        sizes = [entry.size for entry in itertools.islice(self._walk(), MAX_ENTRIES + 1)]
        self._bytes, self._entries = sum(sizes) + unlinked_bytes, len(sizes)
        return self._bytes > self._limit or self._entries > MAX_ENTRIES

    def reserve(self, growth: int, entries: int) -> None:
        """Counts what is about to be written, or raises EDQUOT."""
        if self._bytes + growth > self._limit or self._entries + entries > MAX_ENTRIES:
            raise refusal(errno.EDQUOT)
        self._bytes += growth
        self._entries += entries

    def trim(self, since: float) -> None:
        """Removes what was changed since then until the rest fits: the largest, and then the deepest."""
        entries = sorted(self._walk(), key=lambda entry: (entry.changed_at >= since, entry.size))
        total = sum(entry.size for entry in entries)
        while total > self._limit:
            total -= entries[-1].size
            remove(entries.pop().path)
        entries.sort(key=lambda entry: (entry.changed_at >= since, entry.path.count("/")))
        for entry in reversed(entries[MAX_ENTRIES:]):
            remove(entry.path)
        self.is_over(0)

    def _walk(self) -> Iterator[Entry]:
        """A folder that lies too deep to be measured counts as more than the limit."""
        folders = [(root, 0) for root in self._folder.roots]
        while folders:
            path, depth = folders.pop()
            # The session may be changing it meanwhile.
            with contextlib.suppress(OSError), os.scandir(self._opened_up(path)) as listing:
                for item in listing:
                    with contextlib.suppress(FileNotFoundError):
                        status = item.stat(follow_symlinks=False)
                        size = max(status.st_size, status.st_blocks * _BLOCK_BYTES) // (status.st_nlink or 1)
                        if stat.S_ISDIR(status.st_mode):
                            size = 0
                            if depth < MAX_DEPTH and len(os.fsencode(item.path)) <= _LONGEST_FOLDER:
                                folders.append((item.path, depth + 1))
                            else:
                                size = self._limit + 1
                        yield Entry(item.path, size, status.st_ctime)

    def _opened_up(self, path: str) -> str:
        if not os.access(path, os.R_OK | os.X_OK, effective_ids=True):
            with self._folder.pinned(path) as name:
                name.chmod(0o700)
        return path
