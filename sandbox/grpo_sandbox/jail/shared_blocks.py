"""The locks, arrays and named blocks of `multiprocessing`, kept in the job's shared file."""

import contextlib
import errno
import functools
import marshal
import mmap
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from . import linux, shared_file
from .shared_file import DIRECTORY_BYTES, SEMAPHORE_BYTES, SHARED_FD

# A region is an offset and a size.
Region = tuple[int, int]

_mappings: dict[Region, weakref.WeakSet[mmap.mmap]] = {}
# Never freed, because another process may still wait on one that this process has dropped.
_semaphores: list[object] = []


def new_semaphore(kind: int, value: int, most: int, name: str, unlink: bool) -> Any:
    """Stands in for `_multiprocessing.SemLock`."""
    from multiprocessing.heap import BufferWrapper

    block = BufferWrapper(SEMAPHORE_BYTES)
    _semaphores.append(block)
    address = shared_file.address_of(block.create_memoryview())
    shared_file.set_semaphore(address, value)
    return shared_file.semaphore_at(address, kind, most)


class Arena:
    """Stands in for `multiprocessing.heap.Arena`, from which values and arrays are cut."""

    def __init__(self, size: int) -> None:
        _free_unused()
        self.size = size
        self.buffer = _map((shared_file.reserve(size), size))


def open_block(
    block: Any, name: str | None = None, create: bool = False, size: int = 0, *, track: bool = True
) -> None:
    """Stands in for `SharedMemory.__init__`."""
    if size < 0 or (create and size == 0):
        raise ValueError("'size' must be a positive integer")
    if name is None and not create:
        raise ValueError("'name' can only be None if create=True")
    name = f"/{name or 'psm_' + os.urandom(8).hex()}"
    if create:
        _free_unused()
        with _changing_names() as names:
            if name in names:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), name)
            names[name] = (shared_file.reserve(size), size)
    region = _region_named(_names(), name)
    block._name, block._size, block._mmap = name, region[1], _map(region)
    block._buf = memoryview(block._mmap)


def unlink_block(block: Any) -> None:
    """Stands in for `SharedMemory.unlink`."""
    with _changing_names() as names:
        _region_named(names, block._name)
        del names[block._name]


def prepare_to_fork() -> None:
    """Makes the lock on the names, so that all processes inherit the same one."""
    _names_lock()


def _map(region: Region) -> mmap.mmap:
    linux.show_memory()
    memory = shared_file.map_region(*region)
    _mappings.setdefault(region, weakref.WeakSet()).add(memory)
    return memory


def _free_unused() -> None:
    """Gives back regions without a name or a mapping. Only a process that is alone can know of those."""
    process = sys.modules["multiprocessing.process"]
    if not _mappings or process.parent_process() or process.active_children():
        return
    named = set(_names().values())
    for region, mappings in list(_mappings.items()):
        if region not in named and all(memory.closed for memory in mappings):
            with shared_file.map_region(*region) as memory:
                memory.madvise(mmap.MADV_REMOVE)
            _mappings.pop(region, None)


@functools.cache
def _names_lock() -> tuple[Any, mmap.mmap]:
    """The lock, and the memory that it lives in."""
    memory = shared_file.map_region(shared_file.reserve(SEMAPHORE_BYTES), SEMAPHORE_BYTES)
    address = shared_file.address_of(memory)
    shared_file.set_semaphore(address, 1)
    return shared_file.semaphore_at(address), memory


def _region_named(names: dict[str, Region], name: str) -> Region:
    if name not in names:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return names[name]


def _read_names() -> dict[str, Region]:
    size = int.from_bytes(os.pread(SHARED_FD, 4, 0))
    return marshal.loads(os.pread(SHARED_FD, size, 4)) if size else {}


def _names() -> dict[str, Region]:
    with _names_lock()[0]:
        return _read_names()


@contextlib.contextmanager
def _changing_names() -> Iterator[dict[str, Region]]:
    with _names_lock()[0]:
        names = _read_names()
        yield names
        packed = marshal.dumps(names)
        if 4 + len(packed) > DIRECTORY_BYTES:
            raise OSError(errno.ENOSPC, "the sandbox has no room for more shared memory blocks")
        os.pwrite(SHARED_FD, len(packed).to_bytes(4) + packed, 0)
