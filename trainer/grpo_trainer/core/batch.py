"""What the orchestrator hands to the learner: token sequences with loss weights, packed into micro-batches.

A name that ends in `_C` has a value for each token of a completion.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

Inputs = TypeVar("Inputs")

NO_LABEL = -100
"""The label of a token that is not in the loss."""


@dataclass
class Scores:
    """What the learner adds to a sequence, from the weights that it has when the batch arrives."""

    old_logprobs_C: np.ndarray | None = None
    reference_logprobs_C: np.ndarray | None = None
    sampler_logprobs_C: np.ndarray | None = None
    """The sampler's own, at the temperature of the loss."""
    importance_C: np.ndarray | None = None
    """Corrects for the gap between the sampler's probabilities and the learner's."""


@dataclass(frozen=True)
class TokenSequence:
    """A stretch of a trajectory that goes through the model in one piece."""

    prompt_ids: np.ndarray
    completion_ids: np.ndarray
    loss_weights_C: np.ndarray
    """The update's loss is the sum of each token's loss times this. It is 0 where the model did not write."""
    advantages: np.ndarray
    """One for each token, or a single one for the whole sequence."""
    sampled_logprobs_C: np.ndarray
    scores: Scores = field(default_factory=Scores)


@dataclass(frozen=True)
class MicroBatch(Generic[Inputs]):
    """One forward and backward pass of one rank. All ranks have equally many, so one may hold nothing."""

    inputs: Inputs
    weight: float = 0.0
    """Its share of a term that is a mean over micro-batches, such as a router's loss."""


@dataclass(frozen=True)
class Update(Generic[Inputs]):
    """This rank's micro-batches of one step."""

    micro_batches: Sequence[MicroBatch[Inputs]]
    epoch: float
    """How far training is through its data after this step."""
    ends_batch: bool = True
    """Whether no sampled tokens are left over after this step, so that a checkpoint would resume exactly."""
    metrics: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Batch(Generic[Inputs]):
    """It can feed several steps, or be only a part of one. Then a later batch brings the whole update."""

    updates: Sequence[Update[Inputs]]
    metrics: Mapping[str, float] = field(default_factory=dict)
    new_micro_batches: Sequence[MicroBatch[Inputs]] = ()
    """Each micro-batch of this batch, once, to be scored before the weights move."""
    probes: Sequence[TokenSequence] = ()
    """A few turns that the current weights sampled, to check that the sampler holds the same model."""


Sequences = Sequence[TokenSequence]
"""What a micro-batch of a GRPORun holds."""


@dataclass(frozen=True)
class Labelled:
    """What a micro-batch of an SFTRun holds."""

    tensors: Mapping[str, Any]
    """A model's inputs with their labels, as TRL's collator gives them."""
    token_weight: float
    """Of each labelled token in the update's loss."""


def is_padding_free(config: Any) -> bool:
    """Whether the tensors of `Labelled` are one packed row. `config` is TRL's SFTConfig."""
    return bool(config.padding_free or (config.packing and config.packing_strategy != "wrapped"))
