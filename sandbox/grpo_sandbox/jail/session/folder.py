"""A session's folder, and moving files in and out of it without following its links elsewhere."""

import contextlib
import errno
import itertools
import os
import shutil
import stat
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from .messages import MAX_DEPTH

_LONGEST_PATH = 4095

Reserve = Callable[[int, int], None]
"""Is told of more bytes and more entries before they are made, and may refuse them."""


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Folder:
    """The session may change what is in the two roots, and cannot remove or replace them."""

    def __init__(self, path: str) -> None:
        self.work, self.temporary = self.roots = (f"{path}/work", f"{path}/tmp")
        for root in self.roots:
            Path(root).mkdir(0o700)

    @contextlib.contextmanager
    def pinned(self, path: str | bytes, *, follow: bool = True) -> Iterator[Path]:
        """A name for the file that the session can no longer redirect. Refuses one that is not its own.

        The kernel follows the links, and only then is the place checked, so no link can change in between.
        """
        descriptor = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        try:
            name = Path(f"/proc/self/fd/{descriptor}")
            place = f"{name.readlink()}/"
            if not any(place.startswith(f"{root}/") for root in self.roots):
                raise refusal(errno.EACCES)
            yield name
        finally:
            os.close(descriptor)

    def read(self, path: bytes, most_bytes: int) -> bytes:
        with self.pinned(str(self._absolute(path))) as name:
            _regular_size(name)
            with name.open("rb") as file:
                content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise refusal(errno.EFBIG)
        return content

    def write(self, path: bytes, content: bytes, reserve: Reserve) -> None:
        """Makes the folders that are missing."""
        target = self._absolute(path)
        missing = list(itertools.takewhile(lambda at: not os.path.lexists(at), (target, *target.parents)))
        if len(missing) > MAX_DEPTH:
            raise refusal(errno.ENAMETOOLONG)
        for entry in reversed(missing):
            with self.pinned(str(entry.parent)) as parent:
                if entry == target:
                    reserve(len(content), 1)
                    # An exclusive creation follows no link.
                    with (parent / entry.name).open("xb") as file:
                        file.write(content)
                    return
                reserve(0, 1)
                (parent / entry.name).mkdir(exist_ok=True)
        with self.pinned(str(target)) as name:
            reserve(len(content) - _regular_size(name), 0)
            name.write_bytes(content)

    def _absolute(self, path: bytes) -> Path:
        if b"\0" in path:
            raise refusal(errno.EINVAL)
        if len(path) > _LONGEST_PATH:
            raise refusal(errno.ENAMETOOLONG)
        return Path(self.work, os.fsdecode(path))


def _regular_size(name: Path) -> int:
    """Refuses anything else, such as a named pipe, which would hold the keeper for ever."""
    if not stat.S_ISREG((status := name.stat()).st_mode):
        raise refusal(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EINVAL)
    return status.st_size


def remove(path: str) -> None:
    """Removes a file or a tree. No process of the session may be left."""
    if not os.path.lexists(path):
        return
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        Path(path).unlink()
        return
    try:
        shutil.rmtree(path)
    except (OSError, RecursionError):
        # These two cope with any depth, and follow no link that they meet.
        for command in (("chmod", "-R", "u+rwx"), ("rm", "-rf")):
            subprocess.run([*command, "--", path], stderr=subprocess.DEVNULL, check=False)
