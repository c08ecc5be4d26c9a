"""Saves and restores the reference model, which `sync_ref_model` moves towards the policy."""

import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

logger = logging.getLogger(__name__)


def _share(model: Any, folder: Path, rank: int) -> tuple[dict[str, torch.Tensor], Path, bool]:
    """This rank's tensors, their file, and whether it is the rank to write it."""
    parameters = dict(model.named_parameters())
    is_sharded = any(hasattr(parameter, "ds_tensor") for parameter in parameters.values())
    tensors = {
        name: getattr(parameter, "ds_tensor", parameter).data for name, parameter in parameters.items()
    }
    writer = rank if is_sharded else 0
    return tensors, folder / f"reference/rank-{writer}.safetensors", writer == rank


def save_reference(model: Any, checkpoint: Path, rank: int) -> None:
    """Every rank calls this. Under ZeRO-3 each writes its shard."""
    tensors, file, is_writer = _share(model, checkpoint, rank)
    if is_writer:
        file.parent.mkdir(parents=True, exist_ok=True)
        save_file({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}, file)


def restore_reference(model: Any, checkpoint: Path, rank: int) -> None:
    """Every rank calls this before the model's first pass, while ZeRO-3 holds nothing but the shards."""
    tensors, file, _ = _share(model, checkpoint, rank)
    if not file.exists():
        logger.warning("%s holds no reference model, so that starts again from spec.model.", checkpoint)
        return
    with safe_open(file, framework="pt") as saved:
        for name, tensor in tensors.items():
            tensor.copy_(saved.get_tensor(name))
