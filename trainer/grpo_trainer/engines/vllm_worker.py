"""Loaded into the workers of a vLLM that runs on a CPU, through `--worker-extension-cls`."""

from typing import Any


class CpuWorkerExtension:
    def repack_tied_head(self: Any) -> None:
        """vLLM's CPU back end computes with a packed copy of each matrix, and a reload misses a tied head."""
        head = getattr(self.model_runner.get_model(), "lm_head", None)
        if head is not None and self.model_config.hf_text_config.tie_word_embeddings:
            head.quant_method.process_weights_after_loading(head)
