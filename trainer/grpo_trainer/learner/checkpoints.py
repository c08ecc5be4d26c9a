"""The learner's files in a checkpoint. They have the names and the contents of Transformers' own."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_pt_utils import safe_globals

from grpo_trainer.learner.network import Network
from grpo_trainer.runtime.stopping import RandomState

_OPTIMIZER, _SCHEDULER, _SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"


def _random_state_file(folder: Path, accelerator: Any) -> Path:
    is_alone = accelerator.num_processes == 1
    return folder / ("rng_state.pth" if is_alone else f"rng_state_{accelerator.process_index}.pth")


def save(network: Network, optimizer: Any, scheduler: Any, folder: Path) -> None:
    """Every rank calls this."""
    accelerator = network.accelerator
    folder.mkdir(parents=True, exist_ok=True)
    if network.is_sharded:
        has_adapters = isinstance(network.model, PeftModel)
        network.wrapped.save_checkpoint(str(folder), exclude_frozen_parameters=has_adapters)
    if accelerator.is_main_process:
        if not network.is_sharded:
            network.model.save_pretrained(folder)
            torch.save(optimizer.state_dict(), folder / _OPTIMIZER)
        torch.save(scheduler.state_dict(), folder / _SCHEDULER)
        if accelerator.scaler is not None:
            torch.save(accelerator.scaler.state_dict(), folder / _SCALER)
    state = RandomState.capture()
    on_gpu = {} if state.gpu is None else {"cuda": state.gpu}
    generators = {"python": state.python, "numpy": state.numpy, "cpu": state.cpu, **on_gpu}
    torch.save(generators, _random_state_file(folder, accelerator))


def _read(file: Path, device: Any = "cpu") -> Any:
    return torch.load(file, map_location=device, weights_only=True)


def restore(network: Network, optimizer: Any, scheduler: Any, folder: Path) -> None:
    """Every rank calls this. Weights that are not sharded came with the model."""
    accelerator = network.accelerator
    if network.is_sharded:
        has_adapters = isinstance(network.model, PeftModel)
        deepspeed_load_checkpoint(network.wrapped, str(folder), load_module_strict=not has_adapters)
    else:
        # Straight to the GPUs, since a node's memory would hold a copy for each of its ranks.
        has_gpus = accelerator.device.type != "cpu" and accelerator.num_processes > 1
        optimizer.load_state_dict(_read(folder / _OPTIMIZER, accelerator.device if has_gpus else "cpu"))
    scheduler.load_state_dict(_read(folder / _SCHEDULER))
    if accelerator.scaler is not None and (folder / _SCALER).exists():
        accelerator.scaler.load_state_dict(_read(folder / _SCALER))
    with safe_globals():
        saved = _read(_random_state_file(folder, accelerator))
    gpu = saved.get("cuda")
    if isinstance(gpu, list):  # Transformers saved one for each GPU of the node
        gpu = gpu[accelerator.local_process_index]
    RandomState(saved["python"], saved["numpy"], saved["cpu"], gpu).restore()
