"""Loaded into vLLM's workers, through `--worker-extension-cls`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from grpo_trainer.rounding import rounded_at_random

ADAPTERS_FILE = "adapters.tensors"


def merged(folder: Path, device: torch.device) -> Iterator[tuple[str, torch.Tensor]]:
    """The folder's frozen weights, each with the product of its two factors added."""
    factors = load_file(folder / ADAPTERS_FILE)
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as tensors:  # type: ignore[no-untyped-call,unused-ignore]
            for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                weight = tensors.get_tensor(name)
                if f"{name}.up" in factors:
                    up, down = (factors.pop(f"{name}.{side}").to(device) for side in ("up", "down"))
                    weight = rounded_at_random(weight.to(device).float() + up @ down, weight.dtype, name)
                yield name, weight
    if factors:
        raise ValueError(f"No weights were found for the adapters {', '.join(sorted(factors)[:4])}.")


def repack_experts(model: torch.nn.Module) -> None:
    """vLLM's CPU back end packs experts for its kernel after the first load, and not after a reload."""
    for layer in model.modules():
        if kernel := getattr(getattr(layer, "quant_method", None), "moe_kernel", None):
            kernel.fused_experts.process_weights_after_loading(layer)


class WorkerExtension:
    def reload_weights_with_adapters(self: Any, weights_path: str) -> None:
        self.reload_weights(weights_iterator=merged(Path(weights_path), self.device))

    def repack_for_cpu(self: Any) -> None:
        """vLLM's CPU back end computes with a packed copy of each matrix, and a reload misses a tied head."""
        repack_experts(model := self.model_runner.get_model())
        head = getattr(model, "lm_head", None)
        if head is not None and self.model_config.hf_text_config.tie_word_embeddings:
            head.quant_method.process_weights_after_loading(head)
