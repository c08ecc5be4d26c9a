"""The one memory file that a job's processes may share.

It is new for each job and has no name, so no other job can reach it. The zygote keeps it open and counts its
pages, mapped or not, against the job's memory limit. It is sparse: only pages that were touched exist.
"""

import ctypes
import errno
import functools
import mmap
import os
from typing import Any

from . import linux
from .job import MIB

# Above the limit on open files, so that it costs the program none of them.
SHARED_FD = 256
# The start of the file holds the names of shared memory blocks. The rest is handed out by `reserve`.
DIRECTORY_BYTES = MIB
SEMAPHORE_BYTES = 32

_SPARSE_BYTES = 1 << 38
_UNCOUNTED_BYTES = 16 * MIB

_sem_init = ctypes.CDLL(None).sem_init
_sem_init.argtypes = [ctypes.c_void_p, ctypes.c_int, ctypes.c_uint]


@functools.cache
def _can_count() -> bool:
    """False where holes are reported as used, as in gVisor. There the file is no larger than any other."""
    descriptor = linux.memory_file("trial")
    try:
        os.ftruncate(descriptor, _UNCOUNTED_BYTES)
        return os.fstat(descriptor).st_blocks == 0
    finally:
        os.close(descriptor)


def create() -> int:
    descriptor = linux.memory_file("shared")
    os.ftruncate(descriptor, _SPARSE_BYTES if _can_count() else _UNCOUNTED_BYTES)
    os.lseek(descriptor, DIRECTORY_BYTES, os.SEEK_SET)
    return descriptor


def used_bytes(descriptor: int) -> int:
    return os.fstat(descriptor).st_blocks * 512 if _can_count() else 0


def reserve(size: int) -> int:
    """The offset of that many new bytes. All processes share the file's position, and move it atomically."""
    size += -size % mmap.PAGESIZE
    end = os.lseek(SHARED_FD, size, os.SEEK_CUR)
    if end > os.fstat(SHARED_FD).st_size:
        raise OSError(errno.ENOSPC, "the sandbox has no more shared memory")
    return end - size


def map_region(offset: int, size: int) -> mmap.mmap:
    return mmap.mmap(SHARED_FD, size, offset=offset)


def address_of(memory: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def set_semaphore(address: int, value: int) -> None:
    """Makes a semaphore that works across processes, at an address in the shared file."""
    if value < 0 or _sem_init(address, 1, value):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))


def semaphore_at(address: int, kind: int = 1, most: int = (1 << 31) - 1) -> Any:
    """Python's own semaphore object. Its memory must stay mapped. Kind 0 is a recursive lock."""
    import _multiprocessing  # type: ignore[import-not-found]

    return _multiprocessing.SemLock._rebuild(address, kind, most, None)
