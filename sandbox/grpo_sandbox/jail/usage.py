"""What a group of processes uses now, read from /proc, and what the machine has."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _FAULTS, _TIMES, _THREADS, _ADDRESS_SPACE, _RESIDENT = 0, 7, slice(11, 15), 17, 20, 21
_PARENT, _FLAGS = 1, 6
_FORKED_WITHOUT_EXEC = 0x40


class Memory(NamedTuple):
    """One process's memory. Pages that it shares with others count in full."""

    resident_bytes: int = 0
    faulted_bytes: int = 0
    """A page for each fault so far. A write to a page that is shared since a fork shows only here."""


class Usage(NamedTuple):
    tasks: int
    cpu_seconds: float
    memory: dict[int, Memory]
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


def numbered(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]  # noqa: PTH208
    except (FileNotFoundError, ProcessLookupError):
        return []


def members(leader: int, leader_of: Callable[[int], int]) -> list[int]:
    """The processes of a group or a session, given `os.getpgid` or `os.getsid`."""
    found = []
    for pid in numbered("/proc"):
        try:
            if leader_of(pid) == leader:
                found.append(pid)
        except (ProcessLookupError, PermissionError):
            continue
    return found


def measure(pids: list[int]) -> Usage:
    tasks = ticks = 0
    memory = {}
    runnable = hidden = False
    for pid in pids:
        if not (process := _stat(f"/proc/{pid}")):
            continue
        threads = [process]
        # A process whose first thread has ended shows no memory of its own.
        if int(process[_THREADS]) != 1:
            folder = f"/proc/{pid}/task"
            threads += filter(None, (_stat(f"{folder}/{tid}") for tid in numbered(folder) if tid != pid))
            hidden = hidden or (len(threads) == 1 and process[_STATE] == b"Z")
        tasks += len(threads)
        ticks += sum(map(int, process[_TIMES]))
        pages = max(int(thread[_RESIDENT]) for thread in threads)
        memory[pid] = Memory(pages * _PAGE_BYTES, int(process[_FAULTS]) * _PAGE_BYTES)
        runnable = runnable or any(thread[_STATE] in (b"R", b"D") for thread in threads)
    return Usage(tasks, ticks / _TICKS_PER_SECOND, memory, runnable, hidden)


def _share(pid: int) -> tuple[int, int] | None:
    """A process's share of the ordinary pages that it maps, and of those in memory files, in bytes."""
    try:
        words = Path(f"/proc/{pid}/smaps_rollup").read_bytes().split()
        total, in_files = (int(words[words.index(name) + 1]) * 1024 for name in (b"Pss:", b"Pss_Shmem:"))
    except (OSError, ValueError):
        return None
    return total - in_files, in_files


def distinct_bytes(pids: list[int], shared_bytes: int) -> int:
    """The memory of these processes and their shared file, with each page counted once. This is slow.

    A process that does not show its pages counts in full.
    """
    shares = {pid: _share(pid) for pid in pids}
    ordinary = in_files = 0
    for pid, memory in measure(pids).memory.items():
        # One that ended meanwhile has left its share to the others.
        if memory.resident_bytes:
            share = shares[pid] or (memory.resident_bytes, 0)
            ordinary += share[0]
            in_files += share[1]
    return ordinary + max(in_files, shared_bytes)


def borrows_memory(pid: int) -> bool:
    """Whether it seems to run in its parent's memory, as between vfork and exec. Both then show all of it."""
    if not (child := _stat(f"/proc/{pid}")) or not int(child[_FLAGS]) & _FORKED_WITHOUT_EXEC:
        return False
    # The parent's other threads may change the memory meanwhile.
    parent = int(child[_PARENT])
    before, own, after = (_stat(f"/proc/{each}") for each in (parent, pid, parent))
    if not (before and own and after):
        return False
    least, most = sorted((int(before[_RESIDENT]), int(after[_RESIDENT])))
    return least <= int(own[_RESIDENT]) <= most


def most_growth(before: dict[int, Memory], now: dict[int, Memory]) -> int:
    """A bound on how much more memory the processes hold than they did."""
    growth = 0
    for pid, memory in now.items():
        earlier = before.get(pid, Memory())
        growth += max(0, memory.resident_bytes - earlier.resident_bytes)
        growth += max(0, memory.faulted_bytes - earlier.faulted_bytes)
    return growth


def own_address_space() -> int:
    process = _stat("/proc/self")
    if process is None:
        raise OSError("/proc is not mounted")
    return int(process[_ADDRESS_SPACE])


def machine_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES
