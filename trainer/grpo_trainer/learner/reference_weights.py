"""Saves and restores the reference model, which `sync_ref_model` moves towards the policy."""

import logging
from typing import Any

import torch
from safetensors import safe_open

from grpo_trainer.learner.checkpoints import named_tensors
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.shards import own_part
from grpo_trainer.storage.shares import INDEX, Shares

logger = logging.getLogger(__name__)


def _is_partitioned(model: Any) -> bool:
    return any(hasattr(parameter, "ds_tensor") for parameter in model.parameters())


def _as_shares(model: Any) -> dict[str, torch.Tensor]:
    tensors = named_tensors(model).items()
    return {f"reference.{name}": each for name, each in tensors if isinstance(each, torch.nn.Parameter)}


def _as_file(model: Any, rank: int) -> tuple[str, dict[str, torch.Tensor]]:
    """Under ZeRO-3 each rank has a file. Before format 3, any other reference was whole in that of rank 0."""
    tensors = {name: own_part(each) for name, each in model.named_parameters()}
    return f"reference/rank-{rank if _is_partitioned(model) else 0}.safetensors", tensors


def save_reference(model: Any, save: Save, rank: int) -> None:
    """Every rank calls this."""
    if _is_partitioned(model):
        file, tensors = _as_file(model, rank)
        save.files[file] = tensors
    else:
        save.tensors |= _as_shares(model)


def restore_reference(model: Any, checkpoint: Checkpoint, rank: int) -> None:
    """Every rank calls this before the model's first pass, while ZeRO-3 holds nothing but the shards."""
    if INDEX in checkpoint.sizes:
        shares, tensors = Shares(checkpoint), _as_shares(model)
        if any(name in shares for name in tensors):
            shares.read_into(tensors)
            return
    file, tensors = _as_file(model, rank)
    if file not in checkpoint.sizes:
        logger.warning("%s holds no reference model, so that starts again from spec.model.", checkpoint.path)
        return
    checkpoint.fetch([file])
    with safe_open(checkpoint.path / file, framework="pt") as saved:
        for name, tensor in tensors.items():
            tensor.copy_(saved.get_tensor(name))
