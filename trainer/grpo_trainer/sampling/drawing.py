"""Draws the next token of each row from a model's logits."""

import random
from collections.abc import Callable, Iterable, Sequence

import torch
import transformers

from grpo_api.rollout import Rollout as Sampling

_NUCLEUS_CANDIDATES = 512


def _penalise(logits_V: torch.Tensor, seen: Sequence[int], penalty: float) -> None:
    found = logits_V[list(seen)]
    logits_V[list(seen)] = torch.where(found < 0, found * penalty, found / penalty)


def _keep_nucleus(logits_BV: torch.Tensor, top_p: float) -> torch.Tensor:
    """Keeps the tokens that Transformers' top-p keeps, and seldom sorts a whole vocabulary to find them."""
    by_sorting: Callable[..., torch.Tensor] = transformers.TopPLogitsWarper(top_p)
    if logits_BV.shape[1] <= _NUCLEUS_CANDIDATES:
        return by_sorting(None, logits_BV)
    likeliest_BK = logits_BV.topk(_NUCLEUS_CANDIDATES).values
    totals_BK = (likeliest_BK - logits_BV.logsumexp(-1, keepdim=True)).exp().cumsum(-1)
    last_B1 = (totals_BK < top_p).sum(-1, keepdim=True).clamp(max=_NUCLEUS_CANDIDATES - 2)
    least_B1 = likeliest_BK.gather(1, last_B1)
    kept_BV = logits_BV.masked_fill(logits_BV < least_B1, -torch.inf)
    is_too_wide_B1 = totals_BK.gather(1, last_B1) < top_p
    ends_in_tie_B1 = likeliest_BK.gather(1, last_B1 + 1) == least_B1
    if (needs_sorting_B := (is_too_wide_B1 | ends_in_tie_B1)[:, 0]).any():
        kept_BV[needs_sorting_B] = by_sorting(None, logits_BV[needs_sorting_B])
    return kept_BV


def process_logits(
    logits_BV: torch.Tensor, seen: Iterable[Sequence[int]], sampling: Sampling
) -> torch.Tensor:
    """Applies the penalty, the temperature and the filters, in the order of Transformers' `generate`.

    `seen` has the tokens of each row so far.
    """
    if sampling.repetition_penalty != 1:
        for logits_V, ids in zip(logits_BV, seen, strict=True):
            _penalise(logits_V, ids, sampling.repetition_penalty)
    if sampling.temperature == 0:
        return logits_BV
    if sampling.temperature != 1:
        logits_BV = logits_BV / sampling.temperature
    if sampling.top_k:
        logits_BV = transformers.TopKLogitsWarper(sampling.top_k)(None, logits_BV)
    if sampling.top_p < 1:
        logits_BV = _keep_nucleus(logits_BV, sampling.top_p)
    if sampling.min_p:
        logits_BV = transformers.MinPLogitsWarper(sampling.min_p)(None, logits_BV)
    return logits_BV


def draw_tokens(logits_BV: torch.Tensor, generators: Sequence[random.Random]) -> list[int]:
    """Draws each row's token with that row's generator."""
    # One draw for each row. `multinomial` makes one for each token of the vocabulary.
    totals_BV = logits_BV.softmax(-1).cumsum(-1, dtype=torch.float64)
    points_B1 = totals_BV.new_tensor([[1 - each.random()] for each in generators]) * totals_BV[:, -1:]
    # Weights that are not finite find no token. The step's check of them then says so.
    return torch.searchsorted(totals_BV, points_B1)[:, 0].clamp(max=totals_BV.shape[1] - 1).tolist()
