"""Loaded into vLLM's workers, through `--worker-extension-cls`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from grpo_api.contract import ADAPTERS_FILE
from grpo_trainer.core.rounding import rounded_at_random
from grpo_trainer.sampling.vllm_cpu import repack_experts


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


class WorkerExtension:
    def reload_weights_with_adapters(self: Any, weights_path: str) -> None:
        self.reload_weights(weights_iterator=merged(Path(weights_path), self.device))

    def repack_for_cpu(self: Any) -> None:
        """vLLM's CPU back end computes with a packed copy of each matrix, and a reload misses a tied head."""
        repack_experts(model := self.model_runner.get_model())
        head = getattr(model, "lm_head", None)
        if head is not None and self.model_config.hf_text_config.tie_word_embeddings:
            head.quant_method.process_weights_after_loading(head)
