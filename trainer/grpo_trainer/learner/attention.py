"""Attention over a Layout, for any model that Transformers lets choose its attention function.

Each segment attends to its own keys alone, so no mask grows with the square of the pass or of a sequence.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from grpo_trainer import compat
from grpo_trainer.learner import linear_attention
from grpo_trainer.learner.layout import KEYWORD, Layout

_BLOCK = 256
"""The queries that a mask has rows for."""
Attend = Callable[..., tuple[torch.Tensor, None]]


def _in_blocks(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int, **options: Any
) -> torch.Tensor:
    """Each block of queries gets only the keys that it can see, and a corner of one and the same mask."""
    rows = min(_BLOCK, query.shape[2])
    columns = min(key.shape[2], window + rows - 1)
    is_seen = query.new_ones((rows, columns), dtype=torch.bool).tril(columns - rows)
    is_seen = is_seen.triu(columns - rows - window + 1)
    mask = query.new_zeros(is_seen.shape).masked_fill(~is_seen, -math.inf)
    end, outputs = key.shape[2] - query.shape[2], []
    for block in query.split(rows, 2):
        start, end = max(end - window + 1, 0), end + block.shape[2]
        corner = mask[-block.shape[2] :, start - end :]
        seen = key[:, :, start:end], value[:, :, start:end]
        # A GPU's kernel needs a mask to start at an aligned address.
        outputs.append(
            scaled_dot_product_attention(block, *seen, corner.clone() if query.is_cuda else corner, **options)
        )
    return torch.cat(outputs, 2)


def _segment(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, **options: Any
) -> torch.Tensor:
    own, keys = query.shape[2], key.shape[2]
    if window and window < keys:
        return _in_blocks(query, key, value, window, **options)
    if query.is_cuda and own < keys:
        mask = compat.causal_lower_right(own, keys)
        return scaled_dot_product_attention(query, key, value, mask, **options)
    # A CPU has no kernel for a causal mask that ends at the last key. Blank queries in the prompt's place
    # need no mask, and cost less while the prompt is the shorter.
    if (shared := keys - own) <= own:
        whole = pad(query, (0, 0, shared, 0))
        return scaled_dot_product_attention(whole, key, value, is_causal=True, **options)[:, :, shared:]
    return _in_blocks(query, key, value, keys, **options)


def _by_segment(
    original: Attend, layout: Layout, module: Any, query: Any, key: Any, value: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda:  # of its kernels, only the one for 16 bits takes grouped queries
        key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    chosen = {
        "window": options.get("sliding_window"),
        "dropout_p": options.get("dropout", 0.0),
        "scale": options.get("scaling"),
        "enable_gqa": groups > 1 and not query.is_cuda,
    }
    segments = zip(
        query.split(layout.query_lengths, 2),
        key.split(layout.key_lengths, 2),
        value.split(layout.key_lengths, 2),
        strict=True,
    )
    return torch.cat([_segment(*segment, **chosen).transpose(1, 2) for segment in segments], 1), None


def _at_once(
    original: Attend, layout: Layout, module: Any, query: Any, key: Any, value: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """flash-attn ends each segment's causal mask, and its window, at its last key."""
    lengths = {
        **dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), layout.bounds, strict=True)),
        "max_length_q": max(layout.query_lengths),
        "max_length_k": max(layout.key_lengths),
    }
    return original(module, query, key, value, None, **options | lengths)


BACKENDS = {"sdpa": _by_segment, "flash_attention_2": _at_once}


def _whole_heads(layout: Layout, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    """This rank's heads, with all their queries and with the keys and values of each segment in turn."""
    split, tokens, heads = layout.split, len(layout.ids_T), key.shape[1]
    # Under autocast the rotation leaves these two in float32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    if heads % split.size:  # then several ranks need the same one
        key, value = (
            each.repeat_interleave(math.lcm(heads, split.size) // heads, 1) for each in (key, value)
        )
    query, key, value = (split.by_heads(each, (2, 1), tokens) for each in (query, key, value))
    if sum(layout.key_lengths) > tokens:
        key, value = (each.index_select(2, layout.key_index_K) for each in (key, value))
    return query, key, value


@cache
def _register(name: str) -> None:
    """For good, since gradient checkpointing runs each layer again long after the forward pass."""
    original = AttentionInterface()[name]

    def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        if (layout := options.pop(KEYWORD, None)) is None:
            return original(module, query, key, value, attention_mask, **options)
        output, _ = BACKENDS[name](
            original, layout, module, *_whole_heads(layout, query, key, value), **options
        )
        return layout.split.by_tokens(output, (1, 2)), None

    AttentionInterface.register(name, attend)


def _keep_completions(module: Any, arguments: Any, keywords: Any, output: Any) -> None:
    if layout := keywords.get(KEYWORD):
        output.last_hidden_state = output.last_hidden_state[:, -len(layout.own_labels) :]


def prepare(model: Any) -> None:
    """From now on the model takes `inputs_of` a layout, and its head sees only the completions."""
    _register(model.config.get_text_config()._attn_implementation)
    linear_attention.prepare(model)
    model.base_model.register_forward_hook(_keep_completions, with_kwargs=True, prepend=True)


def inputs_of(layout: Layout) -> dict[str, Any]:
    return {
        "input_ids": layout.split.own(layout.ids_T)[None],
        "position_ids": layout.split.own(layout.positions_T)[None],
        # Given a mask of four dimensions, Transformers builds none. It is never read.
        "attention_mask": torch.ones((1, 1, 1, 1), dtype=torch.bool, device=layout.ids_T.device),
        KEYWORD: layout,
    }
