"""Attention over a Layout, for any model that Transformers lets choose its attention function.

Each segment attends to its own keys alone, so no mask grows with the square of the whole pass.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from grpo_trainer.learner.layout import Layout

_KEYWORD = "grpo_layout"
Attend = Callable[..., tuple[torch.Tensor, None]]


def _segment(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    own, shared = query.shape[2], key.shape[2] - query.shape[2]
    # A CPU has no kernel for a causal mask that ends at the last key, and builds the mask. Blank queries in
    # the prompt's place need none, and cost less while the prompt is the shorter.
    if not shared or (shared <= own and not query.is_cuda):
        whole = pad(query, (0, 0, shared, 0))
        return scaled_dot_product_attention(whole, key, value, is_causal=True, **options)[:, :, shared:]
    return scaled_dot_product_attention(query, key, value, causal_lower_right(own, shared + own), **options)


def _by_segment(
    original: Attend, layout: Layout, module: Any, query: Any, key: Any, value: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    # Under autocast the rotation leaves these two in float32, which a causal bias refuses.
    query, key = query.to(value.dtype), key.to(value.dtype)
    groups = query.shape[1] // key.shape[1]
    if query.is_cuda:  # of its kernels, only the one for 16 bits takes grouped queries
        key, value = (each.repeat_interleave(groups, 1) for each in (key, value))
    chosen = {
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
    """flash-attn ends each segment's causal mask at its last key."""
    lengths = {
        **dict(zip(("cu_seq_lens_q", "cu_seq_lens_k"), layout.bounds, strict=True)),
        "max_length_q": max(layout.query_lengths),
        "max_length_k": max(layout.key_lengths),
    }
    return original(module, query, key, value, None, **options | lengths)


_BACKENDS = {"sdpa": _by_segment, "flash_attention_2": _at_once}


@cache
def _register(name: str) -> None:
    """For good, since gradient checkpointing runs each layer again long after the forward pass."""
    original = AttentionInterface()[name]

    def attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any) -> Any:
        if (layout := options.pop(_KEYWORD, None)) is None:
            return original(module, query, key, value, attention_mask, **options)
        key, value = (each.index_select(2, layout.key_index_K) for each in (key, value))
        return _BACKENDS[name](original, layout, module, query, key, value, **options)

    AttentionInterface.register(name, attend)


def obstacle(model: Any, longest: int) -> str | None:
    """Why this model cannot be packed, as far as its configuration tells. `longest` is in tokens."""
    config = model.config.get_text_config()
    if config._attn_implementation not in _BACKENDS or not model.is_backend_compatible():
        return f"its attention ({config._attn_implementation}) cannot be replaced"
    if config is not model.config:
        return "it takes more than text"
    kinds = {*(getattr(config, "layer_types", None) or ())} - {"full_attention", "sliding_attention"}
    if kinds or model._is_stateful:
        return "not all its layers are plain attention"
    if (getattr(config, "sliding_window", None) or longest) < longest:
        return "its attention has a window that is shorter than the sequences"
    return None


def _keep_completions(module: Any, arguments: Any, keywords: Any, output: Any) -> None:
    if layout := keywords.get(_KEYWORD):
        output.last_hidden_state = output.last_hidden_state[:, -len(layout.labels_C) :]


def prepare(model: Any) -> None:
    """From now on the model takes `inputs_of` a layout, and its head sees only the completions."""
    _register(model.config._attn_implementation)
    model.base_model.register_forward_hook(_keep_completions, with_kwargs=True, prepend=True)


def inputs_of(layout: Layout) -> dict[str, Any]:
    return {
        "input_ids": layout.ids_T[None],
        "position_ids": layout.positions_T[None],
        # Given a mask of four dimensions, Transformers builds none. It is never read.
        "attention_mask": torch.ones((1, 1, 1, 1), dtype=torch.bool, device=layout.ids_T.device),
        _KEYWORD: layout,
    }
