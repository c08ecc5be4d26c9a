"""What vLLM's CPU back end needs in order to take new weights."""

import torch


def repack_experts(model: torch.nn.Module) -> None:
    """vLLM's CPU back end packs experts for its kernel after the first load, and not after a reload."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)
