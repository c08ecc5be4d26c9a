"""How many cores and how much memory this process has, within its container's limits."""

import math
import os
from pathlib import Path

from grpo_sandbox.jail.job import MIB
from grpo_sandbox.jail.usage import machine_memory

CGROUP = Path("/sys/fs/cgroup")

# The router with a full queue, or E2B's notebook server, and each worker's interpreters and buffers.
ROUTER_BYTES = 512 * MIB
WORKER_BYTES = 128 * MIB


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """Empty if a file is missing or says that there is no limit."""
    try:
        numbers = [int(word) for name in names for word in (cgroup / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def cores(cgroup: Path = CGROUP) -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    quota = _numbers(cgroup, "cpu.max") or _numbers(cgroup, "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(usable, math.ceil(quota[0] / quota[1])) if quota else usable


def memory_for_programs(workers: int, cgroup: Path = CGROUP) -> int:
    limits = _numbers(cgroup, "memory.max") or _numbers(cgroup, "memory/memory.limit_in_bytes")
    return share_of_programs(min([machine_memory(), *limits]), workers)


def share_of_programs(total: int, workers: int) -> int:
    return max(total - ROUTER_BYTES - workers * WORKER_BYTES, total // 2)
