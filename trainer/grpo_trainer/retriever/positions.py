"""The places of a question's passages, and the rotation that puts them into their vectors."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import numpy as np
import torch

from grpo_api.retrieval import Positions

_BASE = 10_000
_RUNS = 5
_STRIDE = 20


def _with_gaps(count: int, span: int, seed: Sequence[int]) -> list[int]:
    """Five runs of neighbours, or one for each passage if there are fewer."""
    random, runs = np.random.default_rng(seed), min(_RUNS, count)
    cuts = sorted(random.choice(np.arange(1, count), runs - 1, replace=False).tolist())
    offsets = sorted(random.integers(max(span - count, 1), size=runs).tolist())
    bounds = zip(pairwise([0, *cuts, count]), offsets, strict=True)
    return [index + offset for (start, end), offset in bounds for index in range(start, end)]


def _between(count: int, chosen: Collection[int], stride: int) -> list[int]:
    width = 9 * stride // 10
    return [
        segment * stride + width * index // max(end - start - 1, 1)
        for segment, (start, end) in enumerate(pairwise([0, *sorted(chosen), count]))
        for index in range(end - start)
    ]


def places(settings: Positions, count: int, chosen: Collection[int], seed: Sequence[int]) -> list[int]:
    """The integer part of each passage's position. At 0 a rotation changes nothing."""
    if span := settings.most_passages:
        return [int(place / (settings.interpolation or 1)) for place in _with_gaps(count, span, seed)]
    if settings.scheme == "Relative":
        return _between(count, chosen, settings.stride or _STRIDE)
    return list(range(count)) if settings.scheme == "Absolute" else [0] * count


def rotated(vectors_nd: torch.Tensor, places_n: Sequence[int]) -> torch.Tensor:
    """Each half of a vector gets a rotary embedding of its own, over adjacent pairs."""
    if not any(places_n):
        return vectors_nd
    half = vectors_nd.shape[1] // 2
    rates = _BASE ** (-torch.arange(0, half, 2, dtype=torch.float64) / half)
    angles_np = torch.outer(torch.tensor(places_n, dtype=torch.float64), rates).repeat(1, 2)
    cos, sin = angles_np.cos().to(vectors_nd), angles_np.sin().to(vectors_nd)
    even, odd = vectors_nd[:, 0::2], vectors_nd[:, 1::2]
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], dim=2).flatten(1)
