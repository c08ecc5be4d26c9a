"""Generates on a CPU with Transformers."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpo_trainer.benchmarks.engine import Reply, Request, Setup
from grpo_trainer.benchmarks.sampling import draw

_MAX_BATCH = 32
_CACHE_BYTES = 1 << 30
# Attention over a prompt needs far more memory than its keys and values do.
_PROMPT_TOKENS_AT_ONCE = 4096


def generate(setup: Setup, requests: Sequence[Request]) -> Generator[Reply, None, None]:
    model = AutoModelForCausalLM.from_pretrained(
        setup.folder, dtype=getattr(torch, setup.dtype), trust_remote_code=setup.trust_remote_code
    ).eval()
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
    """Unlike `model.generate`, reads a prompt once for all its samples, and drops a row when it ends."""
    prompts = list(dict.fromkeys(request.prompt_ids for request in batch))
    width = max(map(len, prompts))
    ids_BT = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    mask_BT = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    positions_BT = (mask_BT.cumsum(1) - 1).clamp(min=0)
    output = model(
        input_ids=ids_BT, attention_mask=mask_BT, position_ids=positions_BT, use_cache=True, logits_to_keep=1
    )
    # Each request draws from a generator of its own, so its text does not depend on the rest of the batch.
    live = [
        (request, torch.Generator().manual_seed(request.seed), Reply(request.key, [])) for request in batch
    ]
    rows = [prompts.index(request.prompt_ids) for request in batch]
    while True:
        going = []
        for index, (request, generator, reply) in enumerate(live):
            token = draw(output.logits[rows[index], -1], setup, generator)
            reply.token_ids.append(token)
            if token in setup.stop_ids or len(reply.token_ids) >= request.max_tokens:
                yield reply
            else:
                going.append(index)
        if not going:
            return
        live, rows = [live[index] for index in going], [rows[index] for index in going]
        if rows != list(range(len(mask_BT))):
            output.past_key_values.reorder_cache(torch.tensor(rows))
        mask_BT = torch.nn.functional.pad(mask_BT[rows], (0, 1), value=1)
        output = model(
            input_ids=torch.tensor([reply.token_ids[-1:] for _, _, reply in live]),
            attention_mask=mask_BT,
            position_ids=mask_BT.sum(1, keepdim=True) - 1,
            past_key_values=output.past_key_values,
            use_cache=True,
        )
        rows = list(range(len(live)))
