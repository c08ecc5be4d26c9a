"""Turns a batch's judged episodes into this rank's micro-batches. Tokens travel once, to their trainer."""

import hashlib
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.batch import MicroBatch, Scores, Sequences, TokenSequence, Update
from grpo_trainer.core.dealing import Deal, Dealer, Slice, Summary, slices_by_rank, slices_of_whole
from grpo_trainer.core.packing import Packing
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.core.schedule import Part, Schedule
from grpo_trainer.runtime.ranks import Ranks

Key = tuple[int, int]
"""A sequence's episode, by its position in the batch, and its number within that episode."""


@dataclass(frozen=True)
class Packed:
    updates: list[Update[Sequences]]
    new_micro_batches: list[MicroBatch[Sequences]]
    sequences: int
    """Over all ranks."""


@dataclass
class _OpenStep:
    """What a step has so far, from the batches that it spans."""

    micro_batches: list[MicroBatch[Sequences]] = field(default_factory=list)
    trained: int = 0
    sequences: int = 0


def _summary(sequence: TokenSequence) -> Summary:
    return Summary(
        prompt_digest=hashlib.blake2b(sequence.prompt_ids.tobytes(), digest_size=16).digest(),
        prompt_tokens=len(sequence.prompt_ids),
        completion_tokens=len(sequence.completion_ids),
        loss_tokens=int(np.count_nonzero(sequence.loss_weights_C)),
        has_advantage=bool(sequence.advantages.any()),
    )


class Batcher:
    """Every rank makes each call."""

    def __init__(self, spec: GRPORunSpec, schedule: Schedule, packing: Packing | None, ranks: Ranks) -> None:
        self._schedule, self._ranks, self._seed = schedule, ranks, spec.training.seed
        self._slices_by_rank = not spec.has_episodes
        longest = spec.rollout.max_completion_tokens
        self._dealer = Dealer(spec.algorithm.loss, longest, self._slices_by_rank, ranks.size, packing)
        self._open = _OpenStep()

    @property
    def is_within_step(self) -> bool:
        """Whether an earlier batch has begun the next step."""
        return self._open.sequences > 0

    def pack(self, number: int, parts: Sequence[Part], own: dict[Key, TokenSequence]) -> Packed:
        """`own` has the sequences of the episodes that this rank has played."""
        known = dict(self._ranks.gather([(key, _summary(sequence)) for key, sequence in own.items()]))
        keys = sorted(known)
        summaries, slices = [known[key] for key in keys], self._slices(number, len(keys))
        # Iterations repeat their parts, which are dealt, sent and scored once.
        distinct = {(part.slices, part.step_size): part for part in parts}
        deals = {kind: self._dealer.deal(part, slices, summaries) for kind, part in distinct.items()}
        held = self._send({at: own[key] for at, key in enumerate(keys) if key in own}, list(deals.values()))
        micro_batches = {
            kind: self._micro_batches(deal, distinct[kind], held) for kind, deal in deals.items()
        }
        updates = []
        for part in parts:
            kind = part.slices, part.step_size
            self._open.micro_batches += micro_batches[kind]
            self._open.trained += deals[kind].trained
            self._open.sequences += sum(len(one) for at in part.slices for one in slices[at])
            if part.ends_step:
                updates.append(self._close_step(part, ends_batch=part is parts[-1]))
        return Packed(updates, [each for own in micro_batches.values() for each in own], len(keys))

    def _slices(self, number: int, sequences: int) -> list[Slice]:
        count = self._schedule.slices_per_batch
        if not self._slices_by_rank:
            order = list(range(sequences))
            random.Random(seed_of(self._seed, number)).shuffle(order)
            return slices_of_whole(order, count)
        # The same draws as TRL's from torch's generator, so that a seed gives the steps that it gives there.
        if number % self._schedule.batches_per_epoch == 0:
            torch.empty((), dtype=torch.int64).random_()  # its data loader takes one for each epoch
        orders = self._ranks.gather([torch.randperm(sequences // self._ranks.size).tolist()])
        return slices_by_rank(orders, count)

    def _send(self, own: dict[int, TokenSequence], deals: Sequence[Deal]) -> dict[int, TokenSequence]:
        """Returns the sequences that this rank trains on, by position."""
        outgoing = []
        for rank in range(self._ranks.size):
            wanted = {at for deal in deals for by_rank in deal.micro_batches for at in by_rank[rank]}
            outgoing.append([(at, sequence) for at, sequence in own.items() if at in wanted])
        return dict(self._ranks.exchange(outgoing))

    def _micro_batches(
        self, deal: Deal, part: Part, held: dict[int, TokenSequence]
    ) -> list[MicroBatch[Sequences]]:
        def weighted(at: int) -> TokenSequence:
            weights_C = held[at].loss_weights_C * np.float32(deal.token_weights[at])
            return replace(held[at], loss_weights_C=weights_C, scores=Scores())

        weight = 1 / (part.step_size * self._ranks.size)
        return [
            MicroBatch(list(map(weighted, by_rank[self._ranks.rank])), weight)
            for by_rank in deal.micro_batches
        ]

    def _close_step(self, part: Part, *, ends_batch: bool) -> Update[Sequences]:
        step, self._open = self._open, _OpenStep()
        # With nothing to learn it is still a step, in which momentum and decay move the weights.
        micro_batches, metrics = step.micro_batches or [MicroBatch[Sequences]([])], {}
        if self._dealer.packing:
            share = step.trained / max(step.sequences, 1)
            metrics = {"update/trained_share": share, "update/passes": len(micro_batches)}
        return Update(micro_batches, part.epoch, ends_batch, metrics)
