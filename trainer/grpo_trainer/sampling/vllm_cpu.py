"""What vLLM's CPU back end needs in order to run beside other work, and to take new weights."""

from typing import Any

# vLLM takes these only from the environment.
CPU_VARIABLES = {
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
}


def repack_experts(model: Any) -> None:
    """Packs experts for the CPU's kernel, which vLLM does after the first load and not after a reload."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)
