"""What a group of processes uses now, read from /proc, and what the machine has."""

import os
from collections.abc import Callable
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _TIMES, _THREADS, _ADDRESS_SPACE, _RESIDENT = 0, slice(11, 15), 17, 20, 21


class Usage(NamedTuple):
    processes: int
    tasks: int
    cpu_seconds: float
    resident_bytes: int
    runnable: bool
    hidden: bool
    """A process has threads that /proc does not show, as in gVisor once its first thread has ended."""


def _stat(folder: str) -> list[bytes] | None:
    try:
        descriptor = os.open(f"{folder}/stat", os.O_RDONLY)
        try:
            return os.read(descriptor, 2048).rpartition(b")")[2].split() or None
        finally:
            os.close(descriptor)
    except (FileNotFoundError, ProcessLookupError):
        return None


def _numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]  # noqa: PTH208
    except (FileNotFoundError, ProcessLookupError):
        return []


def members(leader: int, leader_of: Callable[[int], int]) -> list[int]:
    """The processes of a group or a session, given `os.getpgid` or `os.getsid`."""
    found = []
    for pid in _numbered("/proc"):
        try:
            if leader_of(pid) == leader:
                found.append(pid)
        except (ProcessLookupError, PermissionError):
            continue
    return found


def measure(pids: list[int]) -> Usage:
    processes = tasks = ticks = pages = 0
    runnable = hidden = False
    for pid in pids:
        if not (process := _stat(f"/proc/{pid}")):
            continue
        threads = [process]
        # A process whose first thread has ended shows no memory of its own.
        if int(process[_THREADS]) != 1:
            folder = f"/proc/{pid}/task"
            threads += filter(None, (_stat(f"{folder}/{tid}") for tid in _numbered(folder) if tid != pid))
            hidden = hidden or (len(threads) == 1 and process[_STATE] == b"Z")
        processes += 1
        tasks += len(threads)
        ticks += sum(map(int, process[_TIMES]))
        pages += max(int(thread[_RESIDENT]) for thread in threads)
        runnable = runnable or any(thread[_STATE] in (b"R", b"D") for thread in threads)
    return Usage(processes, tasks, ticks / _TICKS_PER_SECOND, pages * _PAGE_BYTES, runnable, hidden)


def own_address_space() -> int:
    process = _stat("/proc/self")
    if process is None:
        raise OSError("/proc is not mounted")
    return int(process[_ADDRESS_SPACE])


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
