"""The working folder of a job: the only place where it may write."""

import os
from collections.abc import Sequence
from pathlib import Path

from . import landlock

SYSTEM_PATHS = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/include", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/usr/local/bin", "/usr/local/include", "/usr/local/lib", "/usr/local/lib64", "/usr/local/libexec"),
    *(
        "/usr/share/zoneinfo",
        "/etc/ld.so.cache",
        "/etc/localtime",
        "/dev/random",
        "/dev/urandom",
        "/dev/zero",
    ),
)


class Scratch:
    """Used by one job at a time and emptied after it, so that its Landlock rules are built only once."""

    def __init__(self, folder: Path, abi: int, python_paths: Sequence[str]) -> None:
        folder.mkdir(0o700)
        self.path = str(folder)
        self.rules = (
            landlock.ruleset(abi, [*SYSTEM_PATHS, *python_paths], [self.path, os.devnull]) if abi else None
        )

    def copy_out(self, name: str, target: int) -> bool:
        """Copies a file within the kernel, past the zygote's memory. False if there is no such file."""
        path = Path(self.path, name)
        if not path.is_file():
            return False
        path.chmod(0o600)
        os.ftruncate(target, 0)
        os.lseek(target, 0, os.SEEK_SET)
        with path.open("rb", buffering=0) as source:
            while os.sendfile(target, source.fileno(), None, 1 << 30):
                pass
        return True

    def clear(self) -> None:
        empty(self.path)


def empty(folder: Path | str, parent: int | None = None) -> None:
    """Removes what is in a folder, even subfolders that were made unreadable.

    It goes by descriptors, because a program can nest folders past the longest path that the kernel takes.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent)
    try:
        for entry in list(os.scandir(descriptor)):
            if entry.is_dir(follow_symlinks=False):
                os.chmod(entry.name, 0o700, dir_fd=descriptor)
                empty(entry.name, descriptor)
                os.rmdir(entry.name, dir_fd=descriptor)
            else:
                os.unlink(entry.name, dir_fd=descriptor)
    finally:
        os.close(descriptor)
