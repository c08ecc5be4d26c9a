"""Where ranks wait for each other during slow work, and share what they have."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpo_trainer.runtime import messages
from grpo_trainer.storage.joining import Parcels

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
        """Every rank's share, joined in order of rank. `messages.encode` says what a share can hold."""
        if self._group is None:
            return share
        data = messages.encode(share)
        sizes = self._all_gather(torch.tensor([len(data)], device="cpu"))
        padded = bytearray(data.ljust(int(torch.cat(sizes).max()), b"\0"))
        parts = self._all_gather(torch.frombuffer(padded, dtype=torch.uint8))
        return [
            item
            for part, size in zip(parts, sizes, strict=True)
            for item in messages.decode(part[: int(size)].numpy().data)
        ]

    def exchange(
        self, outgoing: Sequence[list[T]], unknown: Callable[[Any], object] = messages.refuse
    ) -> list[T]:
        """Sends each rank its own list. Returns what this rank was sent, joined in order of sender."""
        if self._group is None:
            return outgoing[0]
        parcels = [messages.encode(each, unknown) for each in outgoing]
        sizes = torch.tensor([len(parcel) for parcel in parcels], device="cpu")
        dist.all_to_all_single(incoming := torch.empty_like(sizes), sizes, group=self._group)
        sent = torch.frombuffer(bytearray().join(parcels), dtype=torch.uint8)
        received = sent.new_empty(int(incoming.sum()))
        dist.all_to_all_single(received, sent, incoming.tolist(), sizes.tolist(), group=self._group)
        return [
            item
            for parcel in received.split(incoming.tolist())
            for item in messages.decode(parcel.numpy().data)
        ]

    def send_to_first(self, share: list[T], unknown: Callable[[Any], object] = messages.refuse) -> list[T]:
        """Rank 0 gets every rank's share, and the others nothing."""
        return self.exchange([share if rank == 0 else [] for rank in range(self.size)], unknown)

    def swap(self, outgoing: Parcels, incoming: Parcels) -> None:
        """Sends each tensor to its rank, and fills each from its rank. Two ranks list theirs in one order."""
        if self._group is None:
            return
        (sent, sent_sizes), (wanted, sizes) = (self._in_order(parcels) for parcels in (outgoing, incoming))
        received = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        data = torch.cat([received[:0], *sent])
        dist.all_to_all_single(received, data, sizes, sent_sizes, group=self._group)
        for room, values in zip(wanted, received.split([len(room) for room in wanted]), strict=True):
            room.copy_(values)

    def _in_order(self, parcels: Parcels) -> tuple[list[torch.Tensor], list[int]]:
        """The tensors as bytes, in order of rank, and how many bytes each rank has."""
        views, sizes = [], [0] * self.size
        for rank, tensor in sorted(parcels, key=lambda parcel: parcel[0]):
            views.append(tensor.view(-1).view(torch.uint8))
            sizes[rank] += tensor.nbytes
        return views, sizes

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self._group)
        return parts
