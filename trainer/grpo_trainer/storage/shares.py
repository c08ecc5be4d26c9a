"""Tensors as one of PyTorch's distributed checkpoints, of which each rank writes a share and reads its need.

It uses the parts of `torch.distributed.checkpoint`, and not `async_save` and `load`. Those have ranks
unpickle what they send each other, and have every rank copy all of a replicated model.
"""

import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch.distributed.checkpoint import filesystem, metadata, planner
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.tensor import DTensor

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.safe_loading import data_only, read_index
from grpo_trainer.storage.shards import own_part

_FOLDER = "state"
INDEX = f"{_FOLDER}/.metadata"
# PyTorch's writer holds a whole file's tensors in the host's memory, and a reader downloads whole files.
FILE_BYTES = 2**30


class Piece(NamedTuple):
    """A box within a tensor."""

    name: str
    shape: list[int]
    """Of the whole tensor."""
    offsets: list[int]
    values: torch.Tensor


@dataclass(frozen=True)
class Entry:
    """Where a piece has been written."""

    name: str
    dtype: str
    shape: list[int]
    offsets: list[int]
    sizes: list[int]
    file: str
    start: int
    length: int

    @property
    def path(self) -> str:
        return f"{_FOLDER}/{self.file}"


def _replica(tensor: DTensor) -> tuple[int, int]:
    """Which of the ranks that hold this rank's shard it is, and how many they are."""
    own, count, mesh = 0, 1, tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            own, count = own * mesh.size(axis) + mesh.get_local_rank(axis), count * mesh.size(axis)
    return own, count


def own_pieces(tensors: Mapping[str, torch.Tensor], rank: int, ranks: int) -> list[Piece]:
    """What this rank writes. Of the ranks that hold the same values, the one with least to write does."""
    pieces: list[Piece] = []
    loads: dict[int, list[int]] = {}
    for name, tensor in sorted(tensors.items(), key=lambda pair: (-pair[1].numel(), pair[0])):
        own, count = _replica(tensor) if isinstance(tensor, DTensor) else (rank, ranks)
        load = loads.setdefault(count, [0] * count)
        writer = load.index(min(load))
        load[writer] += tensor.nbytes
        if writer != own:
            continue
        if not isinstance(tensor, DTensor):
            pieces.append(Piece(name, list(tensor.shape), [0] * tensor.ndim, tensor.detach()))
        elif (shard := own_part(tensor)).numel():  # a tensor may have fewer rows than ranks
            (box,) = tensor.__create_chunk_list__()
            pieces.append(Piece(name, list(tensor.shape), list(box.offsets), shard))
    return pieces


def _by_file(pieces: Iterable[Piece]) -> Iterator[dict[str, Piece]]:
    held: dict[str, Piece] = {}
    size = 0
    for piece in pieces:
        if held and size + piece.values.nbytes > FILE_BYTES:
            yield held
            held, size = {}, 0
        held[piece.name], size = piece, size + piece.values.nbytes
    if held:
        yield held


def write_pieces(
    pieces: Sequence[Piece], checkpoint: Path, rank: int, on_file: Callable[[], None] = lambda: None
) -> list[Entry]:
    """It is no collective call. The files are flushed by whoever takes them."""
    writer = filesystem.FileSystemWriter(checkpoint / _FOLDER, sync_files=False, per_thread_copy_ahead=0)
    entries = []
    for number, held in enumerate(_by_file(pieces)):
        saving = DefaultSavePlanner(flatten_state_dict=False)
        saving.set_up_planner({name: piece.values for name, piece in held.items()})
        prefix = filesystem._StoragePrefix(f"__{rank}_{number}_")
        plan = planner.SavePlan(saving.create_local_plan().items, storage_data=prefix)
        for result in writer.write_data(writer.prepare_local_plan(plan), saving).wait():
            (name, shape, offsets, values), place = held[result.index.fqn], result.storage_data
            dtype = str(values.dtype).removeprefix("torch.")
            where = place.relative_path, place.offset, place.length
            entries.append(Entry(name, dtype, shape, offsets, list(values.shape), *where))
        on_file()
    return entries


def write_index(entries: Iterable[Entry], checkpoint: Path) -> None:
    """One rank calls this, with the entries of all."""
    index = metadata.Metadata({}, storage_data={}, version=filesystem.CURRENT_DCP_VERSION)
    boxes = defaultdict[str, list[metadata.ChunkStorageMetadata]](list)
    for each in entries:
        boxes[each.name].append(metadata.ChunkStorageMetadata(*map(torch.Size, (each.offsets, each.sizes))))
        index.state_dict_metadata[each.name] = metadata.TensorStorageMetadata(
            metadata.TensorProperties(getattr(torch, each.dtype)), torch.Size(each.shape), boxes[each.name]
        )
        place = filesystem._StorageInfo(each.file, each.start, each.length)
        index.storage_data[metadata.MetadataIndex(each.name, each.offsets)] = place
    for name, whole in index.state_dict_metadata.items():
        assert isinstance(whole, metadata.TensorStorageMetadata)
        if sum(box.sizes.numel() for box in whole.chunks) != whole.size.numel():
            raise RuntimeError(f"The ranks' shares of {name} do not make up the tensor, so it is not saved.")
    (checkpoint / _FOLDER).mkdir(exist_ok=True)
    (checkpoint / INDEX).write_bytes(pickle.dumps(index))


class Shares:
    """The tensors of a checkpoint, for any number of ranks. Reading is no collective call."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        with data_only(checkpoint.path):
            self._index = read_index(checkpoint.path / INDEX)

    def __contains__(self, name: str) -> bool:
        return name in self._index.state_dict_metadata

    def read_into(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Of a sharded tensor it reads only the saved pieces that overlap this rank's shard."""
        for name, tensor in tensors.items():
            if getattr(self._index.state_dict_metadata.get(name), "size", None) != tensor.shape:
                raise self._lacking(name)
        loading = DefaultLoadPlanner(flatten_state_dict=False)
        loading.set_up_planner({name: tensor.detach() for name, tensor in tensors.items()}, self._index)
        plan, found = loading.create_local_plan(), defaultdict[str, int](int)
        for item in plan.items:
            found[item.dest_index.fqn] += math.prod(item.lengths)
        for name, tensor in tensors.items():
            if found[name] != own_part(tensor).numel():
                raise self._lacking(name)
        files = {self._index.storage_data[item.storage_index].relative_path for item in plan.items}
        self._checkpoint.fetch(f"{_FOLDER}/{file}" for file in sorted(files))
        reader = filesystem.FileSystemReader(self._checkpoint.path / _FOLDER)
        reader.set_up_storage_reader(self._index, is_coordinator=False)
        with data_only(self._checkpoint.path):
            reader.read_data(plan, loading).wait()

    def _lacking(self, name: str) -> RunFailure:
        return RunFailure(
            "CheckpointDamaged",
            f"{self._checkpoint.path} does not hold {name} as this model has it. If the trainer's image has "
            "changed, go back to the one that saved it. Or start a new run from an export.",
        )
