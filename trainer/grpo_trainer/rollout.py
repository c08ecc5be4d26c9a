"""The record of sampled tokens, and the interface of whatever samples them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Request:
    """One completion to sample. Requests of one `group` have the same prompt, and may be on several ranks."""

    prompt_ids: Sequence[int]
    group: int
    seed: int


@dataclass(frozen=True)
class Rollout:
    """One sampled completion, in token ids: text is never tokenised a second time."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    logprobs: Sequence[float] | None
    """The sampler's own, for each completion token. None where the trainer's model sampled."""
    group: int
    policy_version: int
    """The number of optimiser steps that the sampling weights had taken."""
    loss_mask: Sequence[int] | None = None
    """1 for each completion token that the model wrote. None where it wrote all."""
    rewards: Sequence[float | None] = ()
    """One for each of the run's rewards, once graded. All None takes it out of its group."""


OnDone = Callable[[int, Rollout], None]
"""Takes a rollout as soon as it has ended, with the position of its request."""


class Engine(Protocol):
    """Every rank makes each call, in the same order."""

    def sync(self, policy_version: int) -> None:
        """Gives the sampler the trainer's current weights."""

    def generate(self, requests: Sequence[Request], policy_version: int, on_done: OnDone) -> list[Rollout]:
        """One rollout for each request, in order. One that cannot tell early need not call `on_done`."""
