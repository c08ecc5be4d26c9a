"""A session's folder, and moving files in and out of it without following its links elsewhere."""

import contextlib
import errno
import os
import shutil
import stat
import subprocess
from collections.abc import Iterator
from pathlib import Path

_LONGEST_PATH = 4095


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class Folder:
    """The session may change what is in the two roots, and cannot remove or replace them."""

    def __init__(self, path: str) -> None:
        self.work, self.temporary = self.roots = (f"{path}/work", f"{path}/tmp")
        for root in self.roots:
            Path(root).mkdir(0o700)

    def holds(self, real_path: str) -> bool:
        return any(f"{real_path}/".startswith(f"{root}/") for root in self.roots)

    @contextlib.contextmanager
    def pinned(self, path: str | bytes, *, follow: bool = True) -> Iterator[Path]:
        """A name for the file that the session can no longer redirect. Refuses one that is not its own."""
        descriptor = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        try:
            name = Path(f"/proc/self/fd/{descriptor}")
            if not self.holds(str(name.readlink())):
                raise refusal(errno.EPERM)
            yield name
        finally:
            os.close(descriptor)

    def read(self, path: bytes, most_bytes: int) -> bytes:
        with os.fdopen(self._open(path, os.O_RDONLY), "rb") as file:
            content = file.read(most_bytes + 1)
        if len(content) > most_bytes:
            raise refusal(errno.EFBIG)
        return content

    def write(self, path: bytes, content: bytes) -> None:
        """Makes the folders that are missing."""
        with os.fdopen(self._open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "wb") as file:
            file.write(content)

    def resolve(self, path: bytes) -> Path:
        """Where a path leads now, from the working folder. Refuses one that leads out."""
        if b"\0" in path:
            raise refusal(errno.EINVAL)
        if len(path) > _LONGEST_PATH:
            raise refusal(errno.ENAMETOOLONG)
        try:
            real = os.path.realpath(Path(self.work, os.fsdecode(path)))
        except RecursionError:
            raise refusal(errno.ELOOP) from None
        if not self.holds(real):
            raise refusal(errno.EACCES)
        return Path(real)

    def _open(self, path: bytes, flags: int) -> int:
        """Goes down the resolved path by descriptors and follows no link, so that one made since fails."""
        real = self.resolve(path)
        base = Path(self.work).parent
        *folders, name = real.relative_to(base).parts
        with contextlib.ExitStack() as stack:
            parent = os.open(base, os.O_PATH)
            stack.callback(lambda: os.close(parent))
            for folder in folders:
                if flags & os.O_CREAT:
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, dir_fd=parent)
                inner = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                os.close(parent)
                parent = inner
            # Without O_NONBLOCK, a named pipe would hold the keeper for ever.
            descriptor = os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644, dir_fd=parent)
        if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise refusal(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL)
        return descriptor


def remove(path: str) -> None:
    """Removes a file or a tree. No process of the session may be left."""
    try:
        if stat.S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            Path(path).unlink()
    except FileNotFoundError:
        return
    except (OSError, RecursionError):
        # These two cope with any depth, and follow no link that they meet.
        for command in (("chmod", "-R", "u+rwx"), ("rm", "-rf")):
            subprocess.run([*command, "--", path], stderr=subprocess.DEVNULL, check=False)
