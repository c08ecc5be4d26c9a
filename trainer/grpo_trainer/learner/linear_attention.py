"""The gated delta layers of Qwen3.5 and Qwen3-Next over a Layout.

They mix tokens in two places: a short convolution, and a recurrent state. Both start afresh at each segment,
or go on from where its prompt ended.
"""

from collections.abc import Callable
from typing import Any

import torch

from grpo_trainer import compat
from grpo_trainer.learner.layout import KEYWORD, Layout

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
"""Those whose layers a test has shown not to leak between sequences."""


def _convolve(
    original: Callable[..., Any], values: Any, weight: Any, bias: Any = None, **options: Any
) -> Any:
    """Each channel has a filter of its own, so ranks share channels as they share heads."""
    layout: Layout | None = options.pop(KEYWORD, None)
    if layout is None:
        return original(values, weight, bias, **options)
    split, reach = layout.split, weight.shape[-1] - 1
    weight, bias = (None if each is None else each.chunk(split.size)[split.index] for each in (weight, bias))
    segments = split.by_heads(values, (2, 1), len(layout.ids_T)).split(layout.query_lengths, 2)
    blank, pieces = values.new_zeros((1, len(weight), reach)), []
    for segment, prompt in zip(segments, layout.prompts, strict=True):
        before = [] if prompt is None else [segments[prompt][:, :, -reach:]]
        pieces += [torch.cat([blank, *before], 2)[:, :, -reach:], segment]
    mixed = original(torch.cat(pieces, 2), weight, bias, **options)
    return split.by_tokens(torch.cat(mixed.split([each.shape[2] for each in pieces], 2)[1::2], 2), (2, 1))


def _recur(original: Callable[..., Any], query: Any, key: Any, value: Any, **options: Any) -> Any:
    layout: Layout | None = options.pop(KEYWORD, None)
    if layout is None:
        return original(query, key, value, **options)
    by_segment = [
        layout.split.by_heads(each, (1, 2), len(layout.ids_T)).split(layout.query_lengths, 1)
        for each in (query, key, value, options["g"], options["beta"])
    ]
    outputs: list[torch.Tensor] = []
    states: list[torch.Tensor | None] = []
    for at, (*inputs, decay, beta, prompt) in enumerate(zip(*by_segment, layout.prompts, strict=True)):
        own = {
            "g": decay,
            "beta": beta,
            "initial_state": None if prompt is None else states[prompt],
            "output_final_state": at in layout.prompts,
        }
        output, state = original(*inputs, **options | own)
        outputs.append(output)
        states.append(state)
    return layout.split.by_tokens(torch.cat(outputs, 1), (1, 2)), None


def prepare(model: Any) -> None:
    if model.config.get_text_config().model_type in MODEL_TYPES:
        compat.wrap_gated_delta_kernels(type(model).__module__, _convolve, _recur)
