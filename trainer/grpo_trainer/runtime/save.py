"""One rank's part of a checkpoint, from the live state to its files."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from grpo_trainer.storage import shares
from grpo_trainer.storage.host_memory import free_memory_bytes

# The copies of a pod's ranks leave at least as much memory as they take.
_MEMORY_MARGIN = 2


@dataclass
class Save:
    """What is put here is read in the background, and must stay as it is until the optimiser's next step."""

    folder: Path
    """Rank 0 may also write small files into it at once."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    """Every rank names the same ones. Each is sharded, as a DTensor, or the same on all ranks."""
    files: dict[str, Any] = field(default_factory=dict)
    """This rank's own, by name: a state for `torch.save`, or the tensors of a .safetensors file."""


def _tensors_in(state: Any) -> Iterator[torch.Tensor]:
    if isinstance(state, torch.Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for value in state.values() if isinstance(state, dict) else state:
            yield from _tensors_in(value)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def side_stream() -> Callable[[], None]:
    """Called on the main thread. A thread that calls the result copies from the GPU beside the kernels."""
    if not torch.cuda.is_initialized():
        return lambda: None
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())

    def use() -> None:
        torch.cuda.set_device(stream.device)  # a new thread starts on the node's first GPU
        torch.cuda.set_stream(stream)

    return use


def write(
    save: Save,
    rank: int,
    ranks: int,
    *,
    ranks_in_pod: int,
    on_read: Callable[[], None],
    on_file: Callable[[], None],
) -> tuple[list[str], list[shares.Entry]]:
    """Returns the names of this rank's files, and its entries for the index.

    It calls `on_read` once it has copied the live state. With no memory for a copy, it writes the state as it
    lies, and does not call it.
    """
    pieces, files = shares.own_pieces(save.tensors, rank, ranks), save.files
    live = {id(tensor): tensor for tensor in _tensors_in([pieces, files])}
    size = sum(tensor.nbytes for tensor in live.values() if not tensor.is_meta)
    if size * ranks_in_pod * _MEMORY_MARGIN <= free_memory_bytes():
        pieces, files = copy.deepcopy((pieces, files), {key: _on_host(each) for key, each in live.items()})
        on_read()
    for name, state in files.items():
        (save.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file(state, save.folder / name)
        else:
            torch.save(state, save.folder / name)
        on_file()
    entries = shares.write_pieces(pieces, save.folder, rank, on_file)
    return [*files, *sorted({entry.path for entry in entries})], entries
