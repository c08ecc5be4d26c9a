"""Draws the next token on a CPU."""

import torch

from grpo_trainer.benchmarks.engine import Setup

_FIRST_CANDIDATES = 64


def draw(logits_V: torch.Tensor, setup: Setup, generator: torch.Generator) -> int:
    if setup.temperature == 0:
        return int(logits_V.argmax())
    tokens_K, weights_K = chances(logits_V, setup)
    totals_K = weights_K.cumsum(0, dtype=torch.float64)
    point = torch.rand((), generator=generator, dtype=torch.float64) * totals_K[-1]
    return int(tokens_K[torch.searchsorted(totals_K, point)])


def chances(logits_V: torch.Tensor, setup: Setup) -> tuple[torch.Tensor, torch.Tensor]:
    """The tokens that top-k and then top-p leave, and weights in proportion to their chances."""
    weights_V = ((logits_V - logits_V.max()) / max(setup.temperature, 1e-6)).exp()
    size = len(weights_V)
    if setup.top_p == 1 and not setup.top_k:
        return torch.arange(size), weights_V
    # Sorting a whole vocabulary for every token is slow, and the nucleus is mostly tiny.
    weights_K, tokens_K = weights_V.topk(min(setup.top_k or _FIRST_CANDIDATES, size))
    wanted = setup.top_p * float((weights_K if setup.top_k else weights_V).sum(dtype=torch.float64))
    while float(weights_K.sum(dtype=torch.float64)) < wanted and len(weights_K) < size:
        weights_K, tokens_K = weights_V.topk(min(16 * len(weights_K), size))
    kept = int((weights_K.cumsum(0, dtype=torch.float64) < wanted).sum()) + 1
    return tokens_K[:kept], weights_K[:kept]
