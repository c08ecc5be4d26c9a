"""The learner's state in a checkpoint: trained weights, the optimiser, its schedule and random numbers."""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_pt_utils import safe_globals

from grpo_trainer.core.rollout import seed_of
from grpo_trainer.learner.network import Network
from grpo_trainer.runtime.save import Save
from grpo_trainer.runtime.stopping import RandomState
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.shares import INDEX, Shares

_OPTIMIZER, _SCHEDULER, _SCALER = "optimizer.pt", "scheduler.pt", "scaler.pt"
_ZERO_RANK = re.compile(r"zero_pp_rank_(\d+)_")
_RANDOM_STATE = re.compile(r"rng_state(_\d+)?\.pth")


def whole_weights(checkpoint: Checkpoint | None) -> Path | None:
    """The folder to load the model from, if it is not `restore` that sets the weights, as before format 3."""
    return checkpoint.path if checkpoint and INDEX not in checkpoint.sizes else None


def named_tensors(model: Any) -> dict[str, torch.Tensor]:
    """Parameters and lasting buffers. Tied weights come once, and under FSDP2 each is this rank's shard."""
    by_identity: dict[int, tuple[str, torch.Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        by_identity.setdefault(id(tensor), (name, tensor))
    return dict(by_identity.values())


def _trained(model: Any, optimizer: Any) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The parameters in the optimiser's order, and the buffers. What is frozen comes with spec.model."""
    tensors = named_tensors(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    parameters = {names[id(each)]: each for group in optimizer.param_groups for each in group["params"]}
    buffers = {} if isinstance(model, PeftModel) else dict(model.named_buffers())
    return parameters, {name: buffer for name, buffer in buffers.items() if name in tensors}


def _with_tensors(state: Any, name: str, replace: Callable[[str, torch.Tensor], torch.Tensor]) -> Any:
    """Replaces the large tensors in a parameter's state. Counts stay, as do other libraries' own types."""
    if isinstance(state, dict):
        return {key: _with_tensors(value, f"{name}.{key}", replace) for key, value in state.items()}
    return replace(name, state) if type(state) in (torch.Tensor, DTensor) and state.ndim else state


def _save_shares(network: Network, optimizer: Any, save: Save) -> None:
    """`optimizer.pt` is the optimiser's state, with a blank for each tensor that is among the shares."""
    parameters, buffers = _trained(network.model, optimizer)
    # A pass can change a buffer, and passes go on during the save.
    weights = parameters | {name: buffer.clone() for name, buffer in buffers.items()}
    save.tensors |= {f"model.{name}": tensor for name, tensor in weights.items()}

    def blank(name: str, tensor: torch.Tensor) -> torch.Tensor:
        save.tensors[name] = tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    state, names = optimizer.state_dict(), list(parameters)
    blanks = {at: _with_tensors(own, f"optimizer.{names[at]}", blank) for at, own in state["state"].items()}
    if network.ranks.rank == 0:
        save.files[_OPTIMIZER] = state | {"state": blanks}


def _restore_shares(network: Network, optimizer: Any, checkpoint: Checkpoint) -> None:
    parameters, buffers = _trained(network.model, optimizer)
    tensors = {f"model.{name}": tensor for name, tensor in (parameters | buffers).items()}
    state, names = _read(checkpoint.path / _OPTIMIZER), list(parameters)

    def with_room(own: Any, owner: str) -> Any:
        parameter = parameters[owner]

        def room(name: str, blank: torch.Tensor) -> torch.Tensor:
            if blank.shape == parameter.shape:  # and so it is sharded as the parameter is
                tensors[name] = torch.empty_like(parameter, dtype=blank.dtype)
            else:
                tensors[name] = torch.empty_like(blank, device=parameter.device)
            return tensors[name]

        return _with_tensors(own, f"optimizer.{owner}", room)

    state["state"] = {at: with_room(own, names[at]) for at, own in state["state"].items()}
    Shares(checkpoint).read_into(tensors)
    optimizer.load_state_dict(state)


def _save_zero(network: Network, save: Save) -> None:
    """DeepSpeed lays out its files as ever, and leaves it to an engine to write them."""
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    class Deferring(TorchCheckpointEngine):  # type: ignore[misc]
        def save(self, state_dict: Any, path: str) -> None:
            save.files[str(Path(path).relative_to(save.folder))] = state_dict

    engine, has_adapters = network.wrapped, isinstance(network.model, PeftModel)
    usual, engine.checkpoint_engine = engine.checkpoint_engine, Deferring()
    try:
        engine.save_checkpoint(str(save.folder), exclude_frozen_parameters=has_adapters)
    finally:
        engine.checkpoint_engine = usual


def _restore_zero(network: Network, checkpoint: Checkpoint) -> None:
    """DeepSpeed reads only this rank's files. It checks that the others exist, so empty ones stand in."""
    ranks = {name: found[1] for name in checkpoint.sizes if (found := _ZERO_RANK.search(name))}
    own = [name for name, rank in ranks.items() if int(rank) == network.ranks.rank]
    checkpoint.fetch(own)
    network.ranks.wait()  # DeepSpeed's loader makes collective calls
    with tempfile.TemporaryDirectory() as folder:
        for name in checkpoint.sizes:
            (link := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
            if name in ranks and name not in own:
                link.touch()
            else:
                link.symlink_to((checkpoint.path / name).absolute())
        has_adapters = isinstance(network.model, PeftModel)
        deepspeed_load_checkpoint(network.wrapped, folder, load_module_strict=not has_adapters)


def _random_state_file(network: Network) -> str:
    return "rng_state.pth" if network.ranks.size == 1 else f"rng_state_{network.ranks.rank}.pth"


def _restore_random_state(network: Network, checkpoint: Checkpoint) -> None:
    if sum(1 for name in checkpoint.sizes if _RANDOM_STATE.fullmatch(name)) != network.ranks.size:
        # These are other ranks than those that saved. Neither the tasks nor sampling draw from this.
        transformers.set_seed(seed_of(network.arguments.seed, checkpoint.step, network.ranks.rank) % 2**32)
        return
    with safe_globals():
        saved = _read(checkpoint.path / _random_state_file(network))
    gpu = saved.get("cuda")
    if isinstance(gpu, list):  # Transformers saved one for each GPU of the node
        gpu = gpu[network.accelerator.local_process_index % len(gpu)]
    RandomState(saved["python"], saved["numpy"], saved["cpu"], gpu).restore()


def _read(file: Path, device: Any = "cpu") -> Any:
    return torch.load(file, map_location=device, weights_only=True)


def add_to(save: Save, network: Network, optimizer: Any, scheduler: Any) -> None:
    """Every rank calls this. It copies no weights."""
    if network.arguments.deepspeed:
        _save_zero(network, save)
    else:
        _save_shares(network, optimizer, save)
    if network.ranks.rank == 0:
        save.files[_SCHEDULER] = scheduler.state_dict()
        if network.accelerator.scaler is not None:
            save.files[_SCALER] = network.accelerator.scaler.state_dict()
    state = RandomState.capture()
    on_gpu = {} if state.gpu is None else {"cuda": state.gpu}
    generators = {"python": state.python, "numpy": state.numpy, "cpu": state.cpu, **on_gpu}
    save.files[_random_state_file(network)] = generators


def restore(network: Network, optimizer: Any, scheduler: Any, checkpoint: Checkpoint) -> None:
    """Every rank calls this, once the model is sharded."""
    accelerator, folder = network.accelerator, checkpoint.path
    if network.arguments.deepspeed:
        _restore_zero(network, checkpoint)
    elif whole_weights(checkpoint):
        # Straight to the GPUs, since a node's memory would hold a copy for each of its ranks.
        has_gpus = accelerator.device.type != "cpu" and accelerator.num_processes > 1
        optimizer.load_state_dict(_read(folder / _OPTIMIZER, accelerator.device if has_gpus else "cpu"))
    else:
        _restore_shares(network, optimizer, checkpoint)
    scheduler.load_state_dict(_read(folder / _SCHEDULER))
    if accelerator.scaler is not None and (folder / _SCALER).exists():
        accelerator.scaler.load_state_dict(_read(folder / _SCALER))
    _restore_random_state(network, checkpoint)
    # A rank may wait long for its files. NCCL would end the others, were they to wait for it in a pass.
    network.ranks.wait()
