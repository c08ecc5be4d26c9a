"""Deals the sequences of a batch to micro-batches and ranks, from their lengths alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_api.training import Loss
from grpo_trainer.core.loss_weights import loss_weights
from grpo_trainer.core.packing import Packing, Shape, plan_passes
from grpo_trainer.core.schedule import Part

Slice = list[list[int]]
"""Positions of sequences, in the sets over which the loss takes its means: one for each rank, or just one."""


@dataclass(frozen=True)
class Summary:
    """What every rank knows of each sequence."""

    prompt_digest: bytes
    prompt_tokens: int
    completion_tokens: int
    loss_tokens: int
    has_advantage: bool


@dataclass(frozen=True)
class Deal:
    """Where the sequences of one part of a step go."""

    micro_batches: list[list[list[int]]]
    """For each micro-batch in turn, the positions that each rank takes."""
    token_weights: dict[int, float]
    """By position, of all the part's sequences, whether or not they get a pass."""

    @property
    def trained(self) -> int:
        return sum(len({at for positions in by_rank for at in positions}) for by_rank in self.micro_batches)


def slices_by_rank(orders: Sequence[Sequence[int]], count: int) -> list[Slice]:
    """As TRL cuts a batch: each rank shuffles its own share by its order, and cuts it into equal runs."""
    share = len(orders[0])
    size = share // count
    return [
        [[rank * share + at for at in order[start : start + size]] for rank, order in enumerate(orders)]
        for start in range(0, share, size)
    ]


def slices_of_whole(order: Sequence[int], count: int) -> list[Slice]:
    """As verl cuts a batch: every mean is over a whole update."""
    return [[list(order[start::count])] for start in range(count)]


@dataclass(frozen=True)
class Dealer:
    """Every rank works out the same deal."""

    loss: Loss
    longest_completion: int
    counts_whole_batch: bool
    """Whether a mean over tokens is over those of the batch, as in TRL, or of the update, as in verl."""
    ranks: int
    packing: Packing | None
    """With None, each rank takes its own sets as they are."""

    def deal(self, part: Part, slices: Sequence[Slice], summaries: Sequence[Summary]) -> Deal:
        weights: dict[int, float] = {}
        totals = [sum(summaries[at].loss_tokens for one in sets for at in one) for sets in slices]
        for number in part.slices:
            sets = slices[number]
            counted = totals if self.counts_whole_batch else [totals[number]]
            for positions in filter(None, sets):
                own = loss_weights(
                    self.loss,
                    [summaries[at].loss_tokens for at in positions],
                    usual_tokens=max(sum(counted), 1) / (len(counted) * len(sets)),
                    longest=self.longest_completion,
                )
                for at, weight in zip(positions, own, strict=True):
                    weights[at] = weight / (len(sets) * part.step_size)
        if self.packing is None:
            return Deal([slices[number] for number in part.slices], weights)
        by_set = zip(*(slices[number] for number in part.slices), strict=True)
        positions = [at for sets in by_set for one in sets for at in one]
        return Deal(self._packed(positions, summaries, self.packing), weights)

    def _packed(
        self, positions: Sequence[int], summaries: Sequence[Summary], packing: Packing
    ) -> list[list[list[int]]]:
        needed = [
            at
            for at in positions
            if summaries[at].completion_tokens and (packing.needs_all or summaries[at].has_advantage)
        ]
        shapes = [
            Shape(
                summaries[at].prompt_digest if packing.shares_prompts else number,
                summaries[at].prompt_tokens,
                summaries[at].completion_tokens,
            )
            for number, at in enumerate(needed)
        ]
        max_rows = None if packing.shares_prompts else packing.max_padded_rows
        sharing = packing.ranks_per_pass
        planned = plan_passes(shapes, self.ranks // sharing, packing.max_tokens, max_rows)
        return [
            [[needed[number] for number in turn[rank // sharing]] for rank in range(self.ranks)]
            for turn in planned
            if any(turn)
        ]
