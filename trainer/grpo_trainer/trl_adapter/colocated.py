"""What TRL leaves out when it starts vLLM in the trainer's process, and when it gives it weights."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from trl.generation import vllm_generation

from grpo_api.logprobs import logprobs_mode
from grpo_api.spec import GRPORunSpec
from grpo_trainer.sampling.vllm_cpu import repack_experts
from grpo_trainer.storage.weights import as_stored, on_device

_ON_CPU = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_HOST_IP": "127.0.0.1"}


def _prepare_cpu() -> None:
    """vLLM's CPU back end would compute with packed copies of the matrices, which no new weights reach."""
    from vllm.model_executor.layers import utils

    pack = utils.dispatch_cpu_unquantized_gemm

    def keep_matrices(layer: Any, remove_weight: bool) -> None:
        if layer.weight.ndim == 2:
            layer.cpu_linear = torch.nn.functional.linear
        else:
            pack(layer, remove_weight)

    utils.dispatch_cpu_unquantized_gemm = keep_matrices
    for name, value in _ON_CPU.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def starting_vllm(spec: GRPORunSpec) -> Iterator[None]:
    """TRL names no precision, so vLLM would choose 16 bits, and it asks for processed probabilities."""
    plain = getattr(vllm_generation, "LLM", None)  # if vLLM is not installed, TRL says so
    if spec.engine != "Colocated" or plain is None:
        yield
        return
    if not spec.workers.gpus:
        _prepare_cpu()
    own = {"dtype": spec.dtype, "logprobs_mode": logprobs_mode(spec)}
    vllm_generation.LLM = lambda **options: plain(**options | own)
    try:
        yield
    finally:
        vllm_generation.LLM = plain


def send_weights(generation: Any, model: Any, dtype: torch.dtype) -> None:
    """Takes the place of TRL's `sync_weights`, and so is a collective call.

    vLLM rearranges some weights for its kernels once they are loaded, such as those of experts. TRL's
    `load_weights` writes over them in the checkpoint's layout, while `reload_weights` rearranges them again.
    TRL would also merge adapters in place and unmerge them, which rounds the frozen weights at each step.
    """
    llm = generation.llm
    if generation.enable_sleep_mode:
        clear_device_cache()
        llm.wake_up(tags=["weights"])
        generation._llm_weights_sleeping = False
    tensors = as_stored(model, on_device(model, dtype))
    llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
    deque(tensors, maxlen=0)  # each rank takes part in every gather, whatever its vLLM has read
    if generation.accelerator.device.type == "cpu":
        llm.apply_model(repack_experts)
    llm.reset_prefix_cache()
