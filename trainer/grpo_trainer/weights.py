"""Writes the policy as plain safetensors, whatever its sharding and adapters, one shard at a time."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

SHARD_BYTES = 2 * 2**30
_ADAPTER = "default"


def gathered(parameters: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Makes ZeRO-3 parameters whole. It is a collective call."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[Any] = deepspeed.zero.GatheredParameters(list(parameters))
    return context


def _base(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The base model's tensors under their names without adapters. Tied weights come once."""
    seen = set()
    for name, tensor in _base(model).state_dict(keep_vars=True).items():
        if "lora_" not in name and id(tensor) not in seen:
            seen.add(id(tensor))
            yield name.replace(".base_layer", ""), tensor


def size_in_bytes(model: Any, dtype: torch.dtype) -> int:
    return sum(getattr(tensor, "ds_numel", tensor.numel()) for _, tensor in _tensors(model)) * dtype.itemsize


def _merged(model: Any, dtype: torch.dtype, *, is_wanted: bool) -> Iterator[tuple[str, torch.Tensor]]:
    # Adapters are added to a copy. Merging in place and unmerging would round the frozen weights each step.
    adapters = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            adapters[id(getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))].append(
                layer
            )
    for name, tensor in _tensors(model):
        layers = adapters[id(tensor)]
        factors = [p for layer in layers for key, p in layer.named_parameters() if key.startswith("lora_")]
        with torch.no_grad(), gathered([tensor, *factors]):
            if not is_wanted:
                continue
            value = tensor.detach()
            for layer in layers:
                value = value.float() + layer.get_delta_weight(_ADAPTER).float()
            kept_type = dtype if isinstance(tensor, torch.nn.Parameter) else value.dtype
            copy = value.to("cpu", kept_type, copy=True).contiguous()
        yield name, copy


def write_weights(
    model: Any, dtype: torch.dtype, folder: Path | None, shard_bytes: int = SHARD_BYTES
) -> None:
    """Every rank calls this. One that passes no folder only helps to gather."""
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    held = total = 0

    def flush(folder: Path) -> None:
        name = f"model-{len(set(files.values())) + 1:05d}.safetensors"
        # Transformers fuses some tensors as it loads, such as experts. vLLM and the Hub expect them apart.
        stored = {k: v.contiguous() for k, v in revert_weight_conversion(_base(model), dict(shard)).items()}
        save_file(stored, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(stored, name))
        shard.clear()

    for name, tensor in _merged(model, dtype, is_wanted=folder is not None):
        if folder is not None and shard and held + tensor.nbytes > shard_bytes:
            flush(folder)
            held = 0
        shard[name] = tensor
        held, total = held + tensor.nbytes, total + tensor.nbytes
    if folder is None:
        return
    flush(folder)
    if len(set(files.values())) == 1:
        (folder / next(iter(files.values()))).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
