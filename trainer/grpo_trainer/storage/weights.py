"""Writes the policy as plain safetensors, whatever its sharding and adapters, one shard at a time."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import revert_weight_conversion

from grpo_trainer.core.rounding import rounded_at_random
from grpo_trainer.storage.shards import among_zeros, gathered, is_under_fsdp, own_part, whole, with_whole

SHARD_BYTES = 2 * 2**30
INDEX_FILE = "model.safetensors.index.json"
_ADAPTER = "default"
_BLOCK = re.compile(r".*?\.\d+\.|.*")

Tensors = dict[str, torch.Tensor]


def base_of(model: Any) -> Any:
    return model.get_base_model() if isinstance(model, PeftModel) else model


def is_untied(model: Any) -> bool:
    """Whether the embedding has an adapter which the head, though it shares the frozen weight, lacks."""
    embedding = model.get_input_embeddings()
    return isinstance(embedding, LoraLayer) and embedding.weight is model.get_output_embeddings().weight


def _tensors(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The base model's tensors under their names without adapters.

    Tied weights come once, unless an adapter on the embedding has made it differ from the head.
    """
    seen, repeats_tied = set(), is_untied(model)
    for name, tensor in base_of(model).state_dict(keep_vars=True).items():
        if "lora_" not in name and (repeats_tied or id(tensor) not in seen):
            seen.add(id(tensor))
            yield name.replace(".base_layer", ""), tensor


def sharded_names(model: Any) -> set[str]:
    """Under FSDP2 every rank has all of any other tensor."""
    return {name for name, tensor in _tensors(model) if isinstance(tensor, DTensor)}


def size_in_bytes(model: Any, dtype: torch.dtype) -> int:
    return sum(getattr(tensor, "ds_numel", tensor.numel()) for _, tensor in _tensors(model)) * dtype.itemsize


def _update_of(layer: Any) -> torch.Tensor:
    """DeepSpeed keeps the factors in 16 bits, in which the product of two small ones can round to zero."""
    stored = [(factor, factor.data) for factor in _factors(layer).values()]
    try:
        for factor, data in stored:
            factor.data = data.float()
        update: torch.Tensor = layer.get_delta_weight(_ADAPTER).float()
        return update
    finally:
        for factor, data in stored:
            factor.data = data


def _factors(layer: Any) -> dict[str, torch.Tensor]:
    return {name: parameter for name, parameter in layer.named_parameters() if name.startswith("lora_")}


def _stored_type(tensor: torch.Tensor, dtype: torch.dtype) -> torch.dtype:
    return dtype if isinstance(tensor, torch.nn.Parameter) else tensor.dtype


def _with_adapters(model: Any) -> Iterator[tuple[str, torch.Tensor, list[Any]]]:
    adapters = defaultdict(list)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            adapters[id(getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))].append(
                layer
            )
    for name, tensor in _tensors(model):
        yield name, tensor, adapters.pop(id(tensor), [])  # a tied head comes later


def _whole_factors(layers: Sequence[Any]) -> AbstractContextManager[Any]:
    """Within this, FSDP2's factors of those adapters are whole. It is a collective call."""
    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(with_whole(layer, list(_factors(layer))))
        return stack.pop_all()


def _adapted_value(value: torch.Tensor, layers: Sequence[Any], dtype: torch.dtype, name: str) -> torch.Tensor:
    # Adapters are added to a copy. Merging in place and unmerging would round the frozen weights each step.
    update = sum(_update_of(layer).to(value.device) for layer in layers)
    return rounded_at_random(value.float() + update, dtype, name)


def _merged(
    model: Any,
    dtype: torch.dtype,
    *,
    is_wanted: Callable[[str], bool],
    with_adapters: bool = True,
    on_host: bool = True,
) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor, adapters in _with_adapters(model):
        layers = adapters if with_adapters else []
        factors = [factor for layer in layers for factor in _factors(layer).values()]
        with torch.no_grad(), gathered([tensor, *factors]), _whole_factors(layers):
            value = whole(tensor, None if layers else dtype)
            if not is_wanted(name):
                continue
            if layers:
                value = _adapted_value(value, layers, dtype, name)
            device = "cpu" if on_host else value.device
            copy = value.to(device, _stored_type(tensor, dtype), copy=True).contiguous()
        yield name, copy


@torch.no_grad()
def own_rows(model: Any, dtype: torch.dtype, names: Container[str]) -> Tensors:
    """Copies this rank's shard of those FSDP2 tensors to the host, with their adapters added.

    The ranks of a replica call it together, and gather only the adapters.
    """
    found = {}
    for name, tensor, layers in _with_adapters(model):
        if name not in names:
            continue
        rows = own_part(tensor)
        if layers:  # in a tensor of the whole size, so that it is rounded as the samplers' weights are
            value, place = among_zeros(tensor)
            with _whole_factors(layers):
                rows = _adapted_value(value, layers, dtype, name)[place]
        found[name] = rows.to(dtype=_stored_type(tensor, dtype)).to("cpu", copy=True).contiguous()
    return found


def on_device(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """A whole copy of one tensor at a time, with its adapters added. Every rank runs through it."""
    return _merged(model, dtype, is_wanted=lambda _: True, on_host=False)


def _by_block(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[Tensors]:
    return (dict(block) for _, block in groupby(tensors, lambda pair: _BLOCK.findall(pair[0])[0]))


def as_stored(model: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Transformers fuses some tensors as it loads, such as experts. vLLM and the Hub expect them apart.

    It holds one numbered block of the model at a time, since a stored tensor can be made of several.
    """
    for block in _by_block(tensors):
        for name, tensor in revert_weight_conversion(base_of(model), block).items():
            yield name, tensor.contiguous()


def stored_on_host(
    model: Any, dtype: torch.dtype, *, is_wanted: bool, with_adapters: bool
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the tensors as they are stored. Every rank runs through it, even one that wants none."""
    # Each is rounded on its device, so that only the narrower type crosses to the host.
    tensors = _merged(model, dtype, is_wanted=lambda _: is_wanted, with_adapters=with_adapters, on_host=False)
    return as_stored(model, ((name, tensor.cpu()) for name, tensor in tensors))


def _blanks(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in _tensors(model):
        shape = getattr(tensor, "ds_shape", tensor.shape)
        yield name, torch.empty(shape, dtype=_stored_type(tensor, dtype), device="meta")


def stored_blanks(model: Any, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the names, shapes and types of `stored_on_host`, with no values and no collective call."""
    return as_stored(model, _blanks(model, dtype))


def stored_config(model: Any, dtype: torch.dtype, source: Path) -> str:
    """Returns the config.json that goes with the stored tensors. `source` is the starting model's folder."""
    # From the source, since training changes the loaded configuration: it turns the cache off.
    config = json.loads((source / "config.json").read_text())
    config.pop("torch_dtype", None)
    if is_untied(model):
        for part in filter(None, (config, config.get("text_config"))):
            part["tie_word_embeddings"] = False
    return json.dumps(config | {"dtype": str(dtype).removeprefix("torch.")}, indent=2)


def plan_files(model: Any, dtype: torch.dtype, shard_bytes: int = SHARD_BYTES) -> dict[str, Tensors]:
    """Returns the blanks of each file's tensors, by the file's name. A numbered block is never divided.

    Under FSDP2 a file is also no larger than a rank's share, since a rank holds one whole to write it.
    """
    if is_under_fsdp(model):
        shard_bytes = min(shard_bytes, size_in_bytes(model, dtype) // torch.distributed.get_world_size())
    files: list[Tensors] = []
    for block in _by_block(_blanks(model, dtype)):
        if not files or bytes_in(files[-1]) + bytes_in(block) > shard_bytes:
            files.append({})
        files[-1] |= block
    return by_file_name(files)


def by_file_name(files: Sequence[Tensors]) -> dict[str, Tensors]:
    if len(files) == 1:
        return {"model.safetensors": files[0]}
    return {f"model-{number:05d}.safetensors": file for number, file in enumerate(files, 1)}


def bytes_in(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def gather_files(
    model: Any, dtype: torch.dtype, own: Mapping[str, Tensors], *, with_adapters: bool = True
) -> Iterator[tuple[str, Tensors]]:
    """Yields this rank's files of the plan, in the host's memory. Every rank runs through it."""
    file_of = {name: file for file, blanks in own.items() for name in blanks}
    tensors: Tensors = {}
    for name, tensor in _merged(model, dtype, is_wanted=file_of.__contains__, with_adapters=with_adapters):
        tensors[name] = tensor
        if len(tensors) == len(own[file_of[name]]):
            yield file_of[name], tensors
            tensors = {}


def write_files(model: Any, files: Iterable[tuple[str, Tensors]], folder: Path) -> None:
    """Frees each file's tensors once it is written. Of `model` it reads only how they are named on disk."""
    for name, tensors in files:
        save_file(dict(as_stored(model, tensors.items())), folder / name, metadata={"format": "pt"})
        tensors.clear()


def index_text(files: Mapping[str, Tensors]) -> str:
    """Takes the tensors as they are stored, by the name of their file."""
    places = {name: file for file, tensors in files.items() for name in tensors}
    total = sum(map(bytes_in, files.values()))
    return json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2)


def write_index(model: Any, plan: Mapping[str, Tensors], folder: Path) -> None:
    if len(plan) > 1:
        stored = {file: dict(as_stored(model, blanks.items())) for file, blanks in plan.items()}
        (folder / INDEX_FILE).write_text(index_text(stored))


def write_weights(
    model: Any,
    dtype: torch.dtype,
    folder: Path | None,
    shard_bytes: int = SHARD_BYTES,
    *,
    with_adapters: bool = True,
) -> None:
    """Every rank calls this. One that passes no folder only helps to gather."""
    plan = plan_files(model, dtype, shard_bytes) if folder else {}
    files = gather_files(model, dtype, plan, with_adapters=with_adapters)
    if folder is None:
        list(files)
    else:
        write_files(model, files, folder)
        write_index(model, plan, folder)


def _adapted(model: Any) -> dict[str, Any]:
    return {
        f"{name}.weight": layer
        for name, layer in base_of(model).named_modules()
        if isinstance(layer, LoraLayer)
    }


def can_send_adapters(model: Any) -> bool:
    """Whether each adapter is two factors of a matrix that has the same name and shape on disk."""
    layers = _adapted(model)
    if not layers or any(type(layer.get_base_layer()) is not torch.nn.Linear for layer in layers.values()):
        return False
    blanks = {
        name: torch.empty(layer.out_features, layer.in_features, device="meta")
        for name, layer in layers.items()
    }
    return bool(revert_weight_conversion(base_of(model), blanks).keys() == layers.keys())


def adapter_factors(model: Any, *, is_wanted: bool) -> dict[str, torch.Tensor]:
    """Every rank calls this. The product of `up` and `down` is what an adapter adds to its weight."""
    layers = _adapted(model)
    pairs = {
        name: (layer.lora_B[_ADAPTER].weight, layer.lora_A[_ADAPTER].weight) for name, layer in layers.items()
    }
    factors = {}
    with torch.no_grad(), gathered([factor for pair in pairs.values() for factor in pair]):
        for name, pair in pairs.items():
            up, down = map(whole, pair)
            if is_wanted:
                factors[f"{name}.up"] = (up.float() * layers[name].scaling[_ADAPTER]).cpu()
                factors[f"{name}.down"] = down.to("cpu", torch.float32, copy=True)
    return factors


def write_adapters(model: Any, file: Path | None) -> None:
    """Every rank calls this. One that passes no file only helps to gather."""
    factors = adapter_factors(model, is_wanted=file is not None)
    if file is not None:
        save_file(factors, file)
