"""Reads parameters that ZeRO-3 or FSDP2 has spread over the ranks. Any other passes through as it is."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.distributed.tensor import DTensor


def own_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a parameter or a gradient. Writing to it changes that."""
    part: torch.Tensor = getattr(tensor, "ds_tensor", tensor).detach()
    return part.to_local() if isinstance(part, DTensor) else part


def is_under_fsdp(model: Any) -> bool:
    return any(isinstance(parameter, DTensor) for parameter in model.parameters())


def gathered(parameters: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Makes ZeRO-3 parameters whole. It is a collective call."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(list(parameters))
    return context


def whole(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Joins the shards of an FSDP2 parameter, which travel as `dtype`. It is a collective call."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):  # NCCL cannot reach a shard that is offloaded
        on_device: Any = tensor.to(tensor.device_mesh.device_type, dtype)
        tensor = on_device.full_tensor()
    return tensor


def among_zeros(tensor: Any) -> tuple[torch.Tensor, slice]:
    """An FSDP2 parameter with zeros for the other ranks' rows, and which rows are this rank's."""
    (box,) = tensor.__create_chunk_list__()
    place = slice(box.offsets[0], box.offsets[0] + box.sizes[0])
    value = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device_mesh.device_type)
    value[place] = own_part(tensor)
    return value, place


def replica_ranks(model: Any) -> list[int]:
    """The ranks that share one copy of an FSDP2 model with this rank, in the order of their rows."""
    mesh = next(model.parameters()).device_mesh
    return torch.distributed.get_process_group_ranks(mesh.get_group(mesh.ndim - 1))


@contextmanager
def with_whole(module: torch.nn.Module, names: Sequence[str]) -> Iterator[None]:
    """Puts whole copies in the place of these FSDP2 parameters, for a while. It is a collective call."""
    found = {name: module.get_parameter(name) for name in names}
    shards = {name: parameter for name, parameter in found.items() if isinstance(parameter, DTensor)}
    try:
        for name, shard in shards.items():
            put_parameter(module, name, torch.nn.Parameter(whole(shard), requires_grad=False))
        yield
    finally:
        for name, shard in shards.items():
            put_parameter(module, name, shard)


def put_parameter(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, parameter)
