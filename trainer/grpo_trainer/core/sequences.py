"""Cuts an episode's trajectories into the sequences that go through the model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import Credit
from grpo_trainer.core.batch import TokenSequence
from grpo_trainer.core.episode import Episode, Turn


@dataclass(frozen=True)
class Cutting:
    """How the trajectories of a source become sequences."""

    joins_turns: bool = True
    """Turns are one sequence for as long as each continues the one before."""
    has_advantage_per_token: bool = False
    """The options that judge whole sequences need one advantage, so there are more only where they differ."""
    truncated: Literal["Keep", "Mask", "Drop"] = "Keep"
    """Of a sequence that ran into its limit. A masked one still counts in a mean over sequences."""
    keeps_unrewarded: bool = False
    """Whether a trajectory with no reward still counts in the loss's divisor and its KL term, as in TRL."""

    @classmethod
    def of(cls, spec: GRPORunSpec) -> "Cutting":
        masks = spec.algorithm.mask_truncated
        if not spec.has_episodes:
            return cls(truncated="Mask" if masks else "Keep", keeps_unrewarded=True)
        credit = spec.episodes.advantages.credit
        # An environment's turns share nearly all their tokens, so each is weighed within one sequence.
        weighs_turns = credit == "PerStep" and spec.environment is not None
        return cls(credit == "Trajectory" or weighs_turns, weighs_turns, "Drop" if masks else "Keep")


def joined(prompt_ids: Sequence[int], turns: Sequence[Turn], advantages: Sequence[float]) -> TokenSequence:
    """Turns that continue each other, after the first one's whole prompt. Each sampled token weighs 1."""
    ids: list[int] = []
    logprobs: list[float] = []
    weights: list[float] = []
    per_token: list[float] = []
    for number, (turn, advantage) in enumerate(zip(turns, advantages, strict=True)):
        read = turn.prompt_ids if number else ()
        zeros, sampled = [0.0] * len(read), len(turn.completion_ids)
        ids += [*read, *turn.completion_ids]
        logprobs += [*zeros, *(turn.logprobs or [math.nan] * sampled)]
        weights += zeros + [1.0] * sampled
        per_token += zeros + [advantage] * sampled
    return TokenSequence(
        prompt_ids=np.asarray(prompt_ids, np.int32),
        completion_ids=np.asarray(ids, np.int32),
        loss_weights_C=np.asarray(weights, np.float32),
        advantages=np.asarray(per_token, np.float32),
        sampled_logprobs_C=np.asarray(logprobs, np.float32),
    )


def sequences_of(episode: Episode, credit: Credit, cutting: Cutting) -> Iterator[TokenSequence]:
    trajectories = episode.trajectories if cutting.keeps_unrewarded else episode.rewarded
    for trajectory, advantages in zip(trajectories, credit, strict=True):
        turns = trajectory.steps
        prompts = {
            at: prompt
            for at, prompt in enumerate(trajectory.prompts())
            if not (cutting.joins_turns and turns[at].continues)
        }
        for start, end in zip(prompts, [*list(prompts)[1:], len(turns)], strict=True):
            if cutting.truncated == "Keep" or not any(turn.is_cut for turn in turns[start:end]):
                sequence = joined(prompts[start], turns[start:end], advantages[start:end])
                single = np.asarray([advantages[start]], np.float32)
                yield sequence if cutting.has_advantage_per_token else replace(sequence, advantages=single)
            elif cutting.truncated == "Mask":
                yield joined(prompts[start], [], [])
