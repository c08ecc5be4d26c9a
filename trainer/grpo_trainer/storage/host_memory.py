"""How much memory a save may use for its copies."""

import contextlib
from pathlib import Path

import psutil

_CGROUP_FILES = {"": ("max", "current"), "memory": ("limit_in_bytes", "usage_in_bytes")}


def free_memory_bytes() -> int:
    """Of the machine, or of the container if that has less. Cached files give way, so they count as free."""
    free = [psutil.virtual_memory().available]
    for folder, names in _CGROUP_FILES.items():
        with contextlib.suppress(OSError, ValueError, KeyError):
            limit, used, stat = (
                Path("/sys/fs/cgroup", folder, f"memory.{n}").read_text() for n in (*names, "stat")
            )
            sizes = dict(line.split() for line in stat.splitlines())
            free.append(int(limit) - int(used) + int(sizes["active_file"]) + int(sizes["inactive_file"]))
    return int(min(free))
