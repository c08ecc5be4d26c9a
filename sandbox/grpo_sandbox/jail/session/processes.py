"""A session's processes: which they are, what they hold, and pausing and ending them."""

import contextlib
import os
import signal
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import usage
from .messages import MAX_TASKS

# A fork that was allowed shows in /proc a little later, so the list is made afresh for so long after one.
_SETTLING_SECONDS = 0.5
# What the kernel may buffer for one descriptor, in no process's memory.
_BUFFER_BYTES = {stat.S_IFIFO: 64 << 10, stat.S_IFSOCK: 256 << 10}


class Held(NamedTuple):
    """What processes hold through their descriptors."""

    buffer_bytes: int
    unlinked_bytes: int


def _states(pid: int) -> set[bytes]:
    """The states of a process's threads that have not ended."""
    states = set()
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                states.add((thread / "stat").read_bytes().rpartition(b")")[2][1:2])
    return states - {b"Z", b"X", b""}


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def end_session(leader: int, spared: int | None = None) -> None:
    """Kills the processes of a Unix session but its leader. Their forks must go unanswered meanwhile."""
    clean_passes = 0
    # A fork that was under way during one pass shows in the next.
    while clean_passes < 2:
        living = [
            pid for pid in usage.members(leader, os.getsid) if pid not in (leader, spared) and _states(pid)
        ]
        for pid in living:
            _send(pid, signal.SIGKILL)
        clean_passes = 0 if living else clean_passes + 1
        if living:
            time.sleep(0.001)


class Processes:
    """The keeper's descendants. It adopts their orphans, so it has a child for as long as there are any."""

    def __init__(self) -> None:
        self._keeper = os.getpid()
        self._pids: list[int] = []
        self._most_tasks = 0
        self._listed_at = self._forked_at = 0.0

    def includes(self, pid: int) -> bool:
        try:
            return pid != self._keeper and os.getsid(pid) == self._keeper
        except OSError:
            return False

    def listed(self) -> list[int]:
        """All of them. This reads the whole of /proc."""
        self._listed_at = time.monotonic()
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            self._pids = []
        else:
            self._pids = [pid for pid in usage.members(self._keeper, os.getsid) if pid != self._keeper]
        return self._pids

    def measure(self) -> usage.Usage:
        """The CPU time includes that of those which have ended."""
        is_stale = time.monotonic() - self._listed_at > 2 * _SETTLING_SECONDS
        if is_stale or self._listed_at < self._forked_at + _SETTLING_SECONDS:
            self.listed()
        used, times = usage.measure(list(filter(self.includes, self._pids))), os.times()
        return used._replace(cpu_seconds=used.cpu_seconds + times.children_user + times.children_system)

    def admit_task(self) -> bool:
        """Counts a process or a thread that is about to start. False if there is no room for it."""
        self._forked_at = time.monotonic()
        if self._most_tasks >= MAX_TASKS:
            self._most_tasks = self.measure().tasks
        self._most_tasks += 1
        return self._most_tasks <= MAX_TASKS

    def held(self) -> Held:
        files = {(status.st_dev, status.st_ino): status for status in self._open_files()}.values()
        unlinked = [file for file in files if stat.S_ISREG(file.st_mode) and not file.st_nlink]
        return Held(
            sum(_BUFFER_BYTES.get(stat.S_IFMT(file.st_mode), 0) for file in files),
            sum(file.st_size for file in unlinked),
        )

    def _open_files(self) -> Iterator[os.stat_result]:
        for pid in self._pids:
            with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        yield descriptor.stat()

    def reap(self) -> dict[int, int]:
        """The exit status, or minus the signal, of each child that has ended."""
        ended = {}
        with contextlib.suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                ended[child[0]] = os.waitstatus_to_exitcode(child[1])
        return ended

    def pause(self) -> None:
        awake = [pid for pid in self.listed() if _states(pid) - {b"T"}]
        for pid in awake:
            _send(pid, signal.SIGSTOP)

    def resume(self) -> None:
        for pid in filter(self.includes, self._pids):
            _send(pid, signal.SIGCONT)

    def end(self, spared: int | None = None) -> None:
        if self.listed():
            end_session(self._keeper, spared)

    @property
    def exist(self) -> bool:
        """Whether the last list had any."""
        return bool(self._pids)
