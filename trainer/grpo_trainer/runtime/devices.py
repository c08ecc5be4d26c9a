"""Checks the devices, and prepares DeepSpeed for a machine with no GPU."""

import os

import torch

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure


def check_processes(spec: RunSpec, world_size: int) -> None:
    if world_size != spec.workers.world_size:
        raise RunFailure(
            "InvalidSpec",
            f"torchrun started {world_size} processes, but the spec asks for {spec.workers.world_size}. "
            "Remove any PET_ variable from spec.workers.env.",
        )


def check_gpus(spec: RunSpec) -> None:
    if spec.workers.gpus > torch.cuda.device_count():
        raise RunFailure(
            "NoGPU",
            f"spec.workers.gpus is {spec.workers.gpus}, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Use the GPU image, and check the node's driver and "
            "spec.workers.runtimeClassName; or set it to 0 to train on the CPU.",
        )


def prepare(spec: RunSpec, world_size: int) -> None:
    check_processes(spec, world_size)
    check_gpus(spec)
    if spec.workers.gpus == 0 and isinstance(spec, LanguageRunSpec) and spec.training.uses_deepspeed:
        _start_deepspeed_on_cpu()


def _start_deepspeed_on_cpu() -> None:
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # This operator speeds up ranks that share memory. Ours are in separate pods, and it needs a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
