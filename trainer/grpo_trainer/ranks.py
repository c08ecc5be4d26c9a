"""Where ranks wait for each other during slow work."""

from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

# NCCL ends the process when a collective waits past its time-out, and spins a GPU until then. A long
# generation or a sandbox outage is no fault, so those waits happen on a gloo group. A dead rank still ends
# the wait at once, by closing its sockets.
_PATIENCE = timedelta(days=7)


class Ranks:
    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.size = dist.get_world_size() if dist.is_initialized() else 1
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE) if self.size > 1 else None

    def wait(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)

    def gather(self, share: list[T]) -> list[T]:
        """Every rank's share, joined in order of rank."""
        if self._group is None:
            return share
        shares: list[Any] = [None] * self.size
        dist.all_gather_object(shares, share, group=self._group)
        return [item for part in shares for item in part]
