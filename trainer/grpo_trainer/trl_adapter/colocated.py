"""What TRL leaves out when it starts vLLM in the trainer's process."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from trl.generation import vllm_generation

from grpo_api.spec import GRPORunSpec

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
    """TRL names no precision, and vLLM would then choose 16 bits whatever the spec says."""
    plain = getattr(vllm_generation, "LLM", None)  # if vLLM is not installed, TRL says so
    if spec.engine != "Colocated" or plain is None:
        yield
        return
    if not spec.workers.gpus:
        _prepare_cpu()
    vllm_generation.LLM = partial(plain, dtype=spec.dtype)
    try:
        yield
    finally:
        vllm_generation.LLM = plain
