"""Decides whether a call has gone past one of its session's limits."""

import time

from .. import usage
from ..job import longest_wall_seconds
from .disk import Disk
from .messages import Excess
from .processes import Held, Processes

SAMPLE_SECONDS = 0.05
# Going through files takes about a tenth of the time.
_REST_PER_WALK = 10
_LONGEST_REST_SECONDS = 1


class Meter:
    """Time asleep counts as CPU time does. Time spent waiting for a CPU is not the call's fault."""

    def __init__(self, processes: Processes, disk: Disk, memory_bytes: int, seconds: float) -> None:
        self._processes = processes
        self._disk = disk
        self._memory_bytes = memory_bytes
        self._seconds = seconds
        self._began = self._sampled_at = self._walk_at = time.monotonic()
        self._cpu_before = processes.measure().cpu_seconds
        self._idle_seconds = 0.0
        self._held = Held(0, 0)
        self.resident_bytes = 0

    def sample(self) -> Excess | None:
        """Measures, if that is due."""
        if (passed := (now := time.monotonic()) - self._sampled_at) < SAMPLE_SECONDS:
            return None
        self._sampled_at = now
        used = self._processes.measure()
        if not used.runnable:
            self._idle_seconds += min(passed, 5 * SAMPLE_SECONDS)
        if excess := self._excess_of_space(used, walks=now >= self._walk_at):
            return excess
        spent = used.cpu_seconds - self._cpu_before + self._idle_seconds
        return (
            "time"
            if spent > self._seconds or now - self._began > longest_wall_seconds(self._seconds)
            else None
        )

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
        room = self._memory_bytes - self._held.buffer_bytes
        self.resident_bytes = sum(process.resident_bytes for process in used.memory.values())
        if self.resident_bytes > room:
            self.resident_bytes = usage.distinct_bytes(list(used.memory), 0)
        return "memory" if self.resident_bytes > room else None
