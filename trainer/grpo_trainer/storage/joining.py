"""Joins FSDP2's shards into the files of an export, in the host's memory and beside training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from grpo_trainer.storage.shards import replica_ranks
from grpo_trainer.storage.weights import Tensors, own_rows, sharded_names

Parcels = Sequence[tuple[int, torch.Tensor]]


class Peers(Protocol):
    """The ranks, as a group on the host."""

    rank: int

    def gather(self, share: list[Any]) -> list[Any]: ...

    def swap(self, outgoing: Parcels, incoming: Parcels) -> None: ...


class Rows:
    """A copy of this rank's rows of the files that its replica writes. File `n` is of rank `n % ranks`."""

    def __init__(self, model: Any, dtype: torch.dtype, plan: Mapping[str, Tensors], ranks: int) -> None:
        """Every rank makes one. The weights may then move on."""
        self._replica, self._sharded, files = replica_ranks(model), sharded_names(model), list(plan.items())
        self._rounds = [
            {rank: file for rank, file in enumerate(files[first : first + ranks]) if rank in self._replica}
            for first in range(0, len(files), ranks)
        ]
        names = {name for turn in self._rounds for _, blanks in turn.values() for name in blanks}
        self._rows = own_rows(model, dtype, names)

    def joined(self, peers: Peers) -> Iterator[tuple[str, Tensors]]:
        """Yields this rank's files. Every rank runs through it, and in each round each gets one file."""
        for turn in self._rounds:
            file, blanks = turn.get(peers.rank, ("", {}))
            tensors, incoming = self._room_for(blanks, peers.rank)
            rows = [(writer, name, self._rows.pop(name)) for writer, (_, of) in turn.items() for name in of]
            outgoing = [(writer, own) for writer, name, own in rows if name in self._sharded and own.numel()]
            peers.swap([parcel for parcel in outgoing if parcel[0] != peers.rank], incoming)
            if file:
                yield file, tensors

    def _room_for(self, blanks: Tensors, own: int) -> tuple[Tensors, Parcels]:
        """Returns the tensors with this rank's rows filled in, and the places for those of the others."""
        tensors, places = {name: self._rows[name] for name in blanks}, []
        for name in filter(self._sharded.__contains__, blanks):
            tensors[name] = torch.empty_like(blanks[name], device="cpu")
            shards = tensors[name].split(math.ceil(len(blanks[name]) / len(self._replica)))
            for rank, rows in zip(self._replica, shards, strict=False):  # it may have fewer rows than ranks
                if rank == own:
                    rows.copy_(self._rows[name])
                elif rows.numel():
                    places.append((rank, rows))
        return tensors, places
