"""Decides whether a call has gone past one of its session's limits."""

import time
from collections.abc import Callable

from .. import usage
from ..job import longest_wall_seconds
from .disk import Disk
from .messages import Excess, Request
from .processes import Held, Processes

SAMPLE_SECONDS = 0.05
# Going through files takes about a tenth of the time.
_REST_PER_WALK = 10
_LONGEST_REST_SECONDS = 1


class Meter:
    """Time asleep counts as CPU time does. Time spent waiting for a CPU or the keeper is free."""

    def __init__(self, processes: Processes, disk: Disk, memory_bytes: int, request: Request) -> None:
        self._processes = processes
        self._disk = disk
        self._memory_bytes = memory_bytes
        self._ceiling_bytes = memory_bytes if request.ceiling_bytes is None else request.ceiling_bytes
        self._seconds = request.seconds
        self._began = self._sampled_at = self._walk_at = time.monotonic()
        self._cpu_before = processes.measure().cpu_seconds
        self._idle_seconds = 0.0
        self._held = Held(0, 0)
        self.resident_bytes = 0
        self.lacks_room = False
        """The last full count was over the ceiling, but within the session's limit."""

    def charge(self, seconds: float) -> None:
        """Counts CPU time that the keeper has spent on the call's behalf."""
        self._idle_seconds += seconds

    def sample(self, is_keeper_awaited: Callable[[], bool]) -> Excess | None:
        """Measures, if that is due. An excess of memory stands only if `recount` finds it too."""
        if (passed := (now := time.monotonic()) - self._sampled_at) < SAMPLE_SECONDS:
            return None
        self._sampled_at = now
        used = self._processes.measure()
        if not used.runnable and not is_keeper_awaited():
            self._idle_seconds += min(passed, 5 * SAMPLE_SECONDS)
        spent = used.cpu_seconds - self._cpu_before + self._idle_seconds
        if spent > self._seconds or now - self._began > longest_wall_seconds(self._seconds):
            return "time"
        return self._excess_of_space(used, walks=now >= self._walk_at)

    def recount(self, pids: list[int]) -> Excess | None:
        """Counts the memory of these processes."""
        excess = self._excess_of_space(usage.measure(pids), walks=False)
        self.lacks_room = bool(excess) and self.resident_bytes + self._held.buffer_bytes <= self._memory_bytes
        return excess

    def conclude(self) -> Excess | None:
        """Measures what the call leaves behind."""
        return self._excess_of_space(self._processes.measure(), walks=True)

    def _excess_of_space(self, used: usage.Usage, *, walks: bool) -> Excess | None:
        if walks:
            began = time.process_time()
            self._held = self._processes.held()
            if self._disk.is_over(self._held.unlinked_bytes):
                return "disk"
            rest = min(_REST_PER_WALK * (time.process_time() - began), _LONGEST_REST_SECONDS)
            self._walk_at = time.monotonic() + rest
        room = min(self._memory_bytes - self._held.buffer_bytes, self._ceiling_bytes)
        self.resident_bytes = sum(process.resident_bytes for process in used.memory.values())
        if self.resident_bytes > room:
            self.resident_bytes = usage.distinct_bytes(list(used.memory), 0)
        return "memory" if self.resident_bytes > room else None
