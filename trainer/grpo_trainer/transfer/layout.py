"""Lays tensors out as safetensors files, in the order in which the learner gives them.

The library's writer needs a file's tensors all at once, and sorts them. In this order a file can be written,
compared and hashed one tensor at a time.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from grpo_trainer.storage.weights import Tensors, by_file_name

_TYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}

Shard = Mapping[str, torch.Tensor]
"""The tensors of one file, in order. Only their shapes and types are read."""


@dataclass(frozen=True)
class Part:
    """A stretch of a file."""

    data: memoryview
    width: int = 1
    """The bytes of one value."""


def shards(tensors: Iterable[tuple[str, torch.Tensor]], shard_bytes: int) -> dict[str, Tensors]:
    """Returns the tensors of each file, by the file's name."""
    found: list[Tensors] = []
    held = 0
    for name, tensor in tensors:
        # The format allows no padding, and readers want each tensor at a multiple of its values' size.
        if not found or held + tensor.nbytes > shard_bytes or held % tensor.itemsize:
            found.append({})
            held = 0
        found[-1][name] = tensor
        held += tensor.nbytes
    return by_file_name(found)


def _header(shard: Shard) -> bytes:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    start = 0
    for name, tensor in shard.items():
        offsets = [start, start + tensor.nbytes]
        entries[name] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": offsets}
        start += tensor.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def parts(shard: Shard, tensors: Iterator[tuple[str, torch.Tensor]]) -> Iterator[Part]:
    """Yields a file's contents. The values are the next of `tensors`, which are in the host's memory."""
    yield Part(memoryview(_header(shard)))
    for planned, blank in shard.items():
        name, tensor = next(tensors)
        if (name, tensor.shape, tensor.dtype) != (planned, blank.shape, blank.dtype):
            raise RuntimeError(
                f"The model's tensors have changed: {name} does not fit the place of {planned}."
            )
        yield Part(tensor.reshape(-1).view(torch.uint8).numpy().data, tensor.itemsize)
