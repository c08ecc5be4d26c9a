"""What label smoothing needs of the model's head: each token's mean log-probability over the vocabulary."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import linear
from trl.trainer.utils import maybe_gather_lm_head_ctx

_TILE = 256
"""The tokens whose logits exist at a time."""


def _of_tile(hidden: Any, weight: Any, bias: Any, cap: float | None, scale: float) -> torch.Tensor:
    logits = linear(hidden, weight, bias).float() * scale
    if cap is not None:
        logits = cap * (logits / cap).tanh()
    return logits.mean(-1) - logits.logsumexp(-1)


class _MeanLogprob(torch.autograd.Function):
    """Checkpointing would not do: ZeRO-3 must gather the head once, however many tiles a rank has."""

    @staticmethod
    def forward(ctx: Any, hidden: Any, weight: Any, bias: Any, cap: float | None, scale: float) -> Any:
        device = hidden.device.type
        ctx.save_for_backward(hidden, weight, bias)
        ctx.settings = cap, scale
        ctx.dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        hidden, *head = (None if each is None else each.to(ctx.dtype) for each in (hidden, weight, bias))
        return torch.cat([_of_tile(tile, head[0], head[1], cap, scale) for tile in hidden.split(_TILE)])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        hidden, weight, bias = ctx.saved_tensors
        with maybe_gather_lm_head_ctx(weight, bias), torch.enable_grad():
            # The head's gradient is summed in float32.
            head = [
                None if each is None else each.detach().float().requires_grad_(is_needed)
                for each, is_needed in zip((weight, bias), ctx.needs_input_grad[1:], strict=False)
            ]
            tiles = [tile.requires_grad_() for tile in hidden.detach().split(_TILE)]
            for tile, own in zip(tiles, gradient.split(_TILE), strict=True):
                cast = [None if each is None else each.to(ctx.dtype) for each in head]
                torch.autograd.backward(_of_tile(tile.to(ctx.dtype), cast[0], cast[1], *ctx.settings), own)
        of_head = (None if each is None else each.grad for each in head)
        return torch.cat([tile.grad for tile in tiles]), *of_head, None, None


mean_logprob: Callable[..., torch.Tensor] = _MeanLogprob.apply
"""Takes hidden states, the head's weight and bias, and the logits' soft cap and scale."""
