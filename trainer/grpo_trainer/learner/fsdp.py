"""Shards a model with PyTorch's `fully_shard`. Between passes every parameter is a DTensor."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner.partial_loading import keeping_rows, take_rows
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.storage.shards import own_part, put_parameter
from grpo_trainer.storage.weights import base_of


def _blocks(model: Any) -> list[torch.nn.Module]:
    """The members of each outermost list of modules: the decoder's layers, and those of a vision tower."""
    if isinstance(model, torch.nn.ModuleList):
        return [
            block
            for child in model
            for block in (_blocks(child) if isinstance(child, torch.nn.ModuleList) else [child])
        ]
    return [block for child in model.children() for block in _blocks(child)]


def _units(model: Any) -> list[torch.nn.Module]:
    """The modules that are gathered each for its own pass.

    The rest is gathered around the whole pass. That includes the head, whose weights the loss reads without
    calling it, and whatever shares a parameter with another module.
    """
    names = [id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False)]

    def shares_none(unit: torch.nn.Module) -> bool:
        own = [id(parameter) for _, parameter in unit.named_parameters(remove_duplicate=False)]
        return bool(own) and sum(map(set(own).__contains__, names)) == len(own)

    return list(filter(shares_none, [model.get_input_embeddings(), *_blocks(model)]))


def _sharded_modules(model: Any) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


@dataclass(frozen=True)
class Fsdp:
    """How the ranks share a model. Neighbouring ranks form a replica. Every rank makes each call."""

    replicas: int
    shards: int
    """The ranks of one replica."""
    dtype: torch.dtype
    """Of the computation. Shards keep the type that they were loaded in, and gradients add up in float32."""
    offloads: bool

    @cached_property
    def _mesh(self) -> DeviceMesh:
        kind = PartialState().device.type
        if not dist.is_initialized():  # a lone rank has joined nobody
            backend = "gloo" if kind == "cpu" else "cpu:gloo,cuda:nccl"
            store = dist.HashStore()  # type: ignore[attr-defined]
            dist.init_process_group(backend, store=store, rank=0, world_size=1)
        if self.replicas == 1:
            return init_device_mesh(kind, (self.shards,), mesh_dim_names=("shard",))
        return init_device_mesh(kind, (self.replicas, self.shards), mesh_dim_names=("replica", "shard"))

    @property
    def _home(self) -> torch.device:
        return torch.device("cpu" if self.offloads else PartialState().device)

    def loading(self) -> AbstractContextManager[None]:
        """A model that is loaded within this can make no pass until `shard` has had it."""
        return keeping_rows(self._mesh.get_local_rank("shard"), self.shards, self._home)

    def shard(self, model: Any, *, stored_as: torch.dtype | None = None) -> None:
        if getattr(model, "is_quantized", False):
            raise RunFailure(
                "InvalidSpec",
                "spec.training.sharding: FSDP2 cannot shard a quantised model. Use DDP, or the model's "
                "unquantised weights.",
            )
        rows = self._set_rows_aside(model, stored_as)
        # Autocast casts what needs it. Casting a layer's inputs would also round its rotary angles.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        pins = self._mesh.device_type != "cpu"
        options: dict[str, Any] = {
            "mesh": self._mesh,
            "mp_policy": precision,
            "offload_policy": CPUOffloadPolicy(pin_memory=pins) if self.offloads else OffloadPolicy(),
            "reshard_after_forward": True,
        }
        for unit in _units(base_of(model)):
            # A model with a module for each expert leaves out other experts on each rank.
            fully_shard(unit, **options).set_reduce_scatter_unused_params(True)
        fully_shard(model, **options)
        for name, blank in model.named_parameters():
            layout = {"shape": blank.shape, "stride": blank.stride()}
            filled = DTensor.from_local(rows.pop(name), self._mesh, blank.placements, **layout).to(self._home)
            torch.utils.swap_tensors(blank, torch.nn.Parameter(filled, blank.requires_grad))
        self._make_first_pass(model)

    def _set_rows_aside(self, model: Any, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
        """Leaves blanks in the model, since `fully_shard` would move each whole parameter to the device."""
        place, rows, blanks = self._mesh.get_local_rank("shard"), {}, {}
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            if id(parameter) not in blanks:
                rows[name] = take_rows(parameter, place, self.shards).to(self._home, dtype)
                blank = torch.empty(parameter.shape, dtype=rows[name].dtype, device="meta")
                blanks[id(parameter)] = torch.nn.Parameter(blank, parameter.requires_grad)
            put_parameter(model, name, blanks[id(parameter)])
        return rows

    def _make_first_pass(self, model: Any) -> None:
        """The first pass tells FSDP2 which module is the outermost, and which parameters are trained.

        Neither a sampler, which calls past PEFT, nor a reference, whose adapters are off, may make that one.
        """
        device = PartialState().device
        model.eval()
        with torch.no_grad(), torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
            model(input_ids=torch.zeros((1, 2), dtype=torch.long, device=device), use_cache=False)

    def compile(self, model: Any, backend: str, mode: str | None) -> None:
        """Layer by layer, since the collectives between them are not compiled."""
        for block in _blocks(base_of(model)):
            block.compile(backend=backend, mode=mode)

    def prepare_pass(self, model: FSDPModule, *, is_last: bool) -> None:
        """Gradients are sharded after each pass, and cross between replicas only after a step's last."""
        if self.replicas > 1 and not self.offloads:  # until then they would wait on the device
            model.set_requires_all_reduce(is_last)

    def clip_gradients(self, model: Any, limit: float, ranks: Ranks) -> float:
        """Returns their norm before. Ranks add it up on gloo, which also reaches offloaded gradients."""
        parts = [own_part(parameter.grad) for parameter in model.parameters() if parameter.grad is not None]
        own = float(torch.nn.utils.get_total_norm([part for part in parts if part.numel()]))
        norm = math.hypot(*ranks.gather([own])[: self.shards])
        if norm > limit:
            for part in parts:
                part.mul_(limit / (norm + 1e-6))
        return norm

    @contextmanager
    def unsharded(self, model: Any) -> Iterator[None]:
        """Within this each rank holds the whole model, and its passes need no other rank."""
        modules = _sharded_modules(model)
        for module in modules:
            module.set_reshard_after_forward(False, recurse=False)
            module.unshard()
        try:
            yield
        finally:
            for module in modules:
                module.set_reshard_after_forward(True, recurse=False)
            # It shards them again, and forgets the order of their passes. That differs between the ranks, and
            # would decide what the next backward pass gathers ahead.
            model.reset_iter_state()
