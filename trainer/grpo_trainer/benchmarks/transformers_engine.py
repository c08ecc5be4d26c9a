"""Generates on a CPU with Transformers."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpo_trainer.benchmarks.engine import Reply, Request, Setup
from grpo_trainer.benchmarks.sampling import draw
from grpo_trainer.sampling.decoding import decode

_MAX_BATCH = 32
_CACHE_BYTES = 1 << 30
# Attention over a prompt needs far more memory than its keys and values do.
_PROMPT_TOKENS_AT_ONCE = 4096


def load(setup: Setup) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        setup.folder, dtype=getattr(torch, setup.dtype), trust_remote_code=setup.trust_remote_code
    ).eval()


def generate(setup: Setup, requests: Sequence[Request]) -> Generator[Reply, None, None]:
    model = load(setup)
    for batch in _batches(requests, _CACHE_BYTES // _cache_bytes_per_token(model)):
        yield from _decode(model, setup, batch)


def _cache_bytes_per_token(model: Any) -> int:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * cached_heads * head_size * model.dtype.itemsize)


def _batches(requests: Sequence[Request], cache_tokens: int) -> Iterator[list[Request]]:
    """Prompts of like length go together, as many as fit even if every completion runs to its limit."""
    batch: list[Request] = []
    for request in sorted(requests, key=lambda request: (len(request.prompt_ids), request.prompt_ids)):
        grown, width = [*batch, request], len(request.prompt_ids)
        fits = (
            len(grown) <= _MAX_BATCH
            and len(grown) * (width + max(each.max_tokens for each in grown)) <= cache_tokens
            and len({each.prompt_ids for each in grown}) * width <= max(_PROMPT_TOKENS_AT_ONCE, width)
        )
        if batch and not fits:
            yield batch
            grown = [request]
        batch = grown
    if batch:
        yield batch


@torch.inference_mode()
def _decode(model: Any, setup: Setup, batch: list[Request]) -> Iterator[Reply]:
    # Each request draws from a generator of its own, so its text does not depend on the rest of the batch.
    generators = [torch.Generator().manual_seed(request.seed) for request in batch]

    def choose(logits_BV: torch.Tensor, live: list[int]) -> list[int]:
        return [draw(logits_V, setup, generators[at]) for logits_V, at in zip(logits_BV, live, strict=True)]

    prompts, completions = [request.prompt_ids for request in batch], [list[int]() for _ in batch]
    limits = [request.max_tokens for request in batch]
    for at in decode(model, prompts, completions, limits=limits, stop_ids=setup.stop_ids, choose=choose):
        yield Reply(batch[at].key, completions[at])
