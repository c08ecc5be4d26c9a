"""The record of sampled tokens, and the interface of whatever samples them."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

ALTERNATIVES = 20
"""A token's entropy is summed over this many of the likeliest, which is all that vLLM reports."""


def seed_of(*parts: int) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def mean_entropy(alternatives: Iterable[Iterable[float]]) -> float:
    """Takes, for each token, the log-probabilities of the likeliest."""
    likeliest = (sorted(logprobs, reverse=True)[:ALTERNATIVES] for logprobs in alternatives)
    return fmean(
        -sum(math.exp(value) * value for value in each if math.isfinite(value)) for each in likeliest
    )


@dataclass(frozen=True)
class Request:
    """One completion to sample. Requests of one `group` have the same prompt, and may be on several ranks."""

    prompt_ids: Sequence[int]
    group: int
    seed: int
    max_tokens: int | None = None
    """Less than the run's limit."""
    stop: tuple[str, ...] = ()
    """The completion ends with the token that completes one of these."""
    with_entropy: bool = False


@dataclass(frozen=True)
class Rollout:
    """One sampled completion, in token ids: text is never tokenised a second time."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    logprobs: Sequence[float] | None
    """The sampler's own, for each completion token. None where no loss or trace needs them."""
    group: int
    policy_version: int
    """The number of optimiser steps that the weights which sampled its first token had taken."""
    is_cut: bool = False
    """It ran into its limit of tokens."""
    entropy: float | None = None
    """The mean over its tokens, if it was asked for."""
    later_versions: Sequence[tuple[int, int]] = ()
    """For each time that new weights arrived while it was sampled: their first token, and their version."""


class Sampler(Protocol):
    """Takes requests one by one, at any time."""

    def submit(self, request: Request) -> Future[Rollout]:
        """Starts a completion, from any thread. Cancelling the future ends it."""

    def pump(self) -> bool:
        """Works or waits for a moment, in the thread that made it. False if no request is under way."""


class Engine(Protocol):
    """Gives samplers with the learner's weights. Every rank makes each call, in the same order."""

    is_in_lockstep: bool
    """Each token is a collective, so a rank may not abandon sampling early."""

    def sync(self, policy_version: int) -> None:
        """Gives the engine the learner's current weights. It is a collective call."""

    def sampler(self, policy_version: int) -> AbstractContextManager[Sampler]:
        """Serves requests until the context is left, which cancels those that are still under way.

        With sidecars or a pool it makes no collective call, may run in a background thread, and may stay open
        over later calls of `sync`. Each request is then answered by weights no older than the last of those.
        """

    def take_metrics(self) -> dict[str, float]:
        """Says how its servers have fared since the last call. It is no collective call."""
