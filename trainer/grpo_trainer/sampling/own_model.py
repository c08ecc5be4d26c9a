"""Samples from the trainer's own model."""

import random
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import transformers

from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.rollout import OnDone, Request, Rollout
from grpo_trainer.sampling.decoding import decode


def _warpers(sampling: Sampling) -> list[Any]:
    """In the order of Transformers' `generate`."""
    wanted = {
        transformers.TemperatureLogitsWarper: sampling.temperature != 1 and float(sampling.temperature),
        transformers.TopKLogitsWarper: sampling.top_k,
        transformers.TopPLogitsWarper: sampling.top_p < 1 and sampling.top_p,
        transformers.MinPLogitsWarper: sampling.min_p,
    }
    return [warper(value) for warper, value in wanted.items() if value]


def _penalise(logits_V: torch.Tensor, seen: Sequence[int], penalty: float) -> None:
    found = logits_V[list(seen)]
    logits_V[list(seen)] = torch.where(found < 0, found * penalty, found / penalty)


def shaped(logits_BV: torch.Tensor, seen: Iterable[Sequence[int]], sampling: Sampling) -> torch.Tensor:
    """`seen` has the tokens of each row so far."""
    if sampling.repetition_penalty != 1:
        for logits_V, ids in zip(logits_BV, seen, strict=True):
            _penalise(logits_V, ids, sampling.repetition_penalty)
    for warper in _warpers(sampling) if sampling.temperature else ():
        logits_BV = warper(None, logits_BV)
    return logits_BV


def drawn(logits_BV: torch.Tensor, chances: Sequence[random.Random]) -> list[int]:
    # One draw for each row. `multinomial` makes one for each token of the vocabulary.
    totals_BV = logits_BV.softmax(-1).cumsum(-1, dtype=torch.float64)
    points_B1 = totals_BV.new_tensor([[1 - chance.random()] for chance in chances]) * totals_BV[:, -1:]
    # Weights that are not finite find no token. The step's check of them then says so.
    return torch.searchsorted(totals_BV, points_B1)[:, 0].clamp(max=totals_BV.shape[1] - 1).tolist()


@torch.no_grad()
def sample(
    model: Any,
    requests: Sequence[Request],
    sampling: Sampling,
    stop_ids: Collection[int],
    policy_version: int,
    on_done: OnDone,
) -> list[Rollout]:
    """A completion follows from its request's seed, whatever else is in the batch."""
    prompts, completions = [request.prompt_ids for request in requests], [list[int]() for _ in requests]
    chances = [random.Random(request.seed) for request in requests]

    def choose(logits_BV: torch.Tensor, live: list[int]) -> list[int]:
        seen = ([*prompts[at], *completions[at]] for at in live)
        return drawn(shaped(logits_BV, seen, sampling), [chances[at] for at in live])

    rollouts = [
        Rollout(request.prompt_ids, completion, None, request.group, policy_version)
        for request, completion in zip(requests, completions, strict=True)
    ]
    limits = [sampling.max_completion_tokens] * len(requests)
    for at in decode(model, prompts, completions, limits=limits, stop_ids=stop_ids, choose=choose):
        on_done(at, rollouts[at])
    return rollouts
