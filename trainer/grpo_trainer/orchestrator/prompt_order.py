"""Which prompts each batch has. It follows from the seed alone, so a resumed run needs no record of it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch

from grpo_trainer.core.rollout import seed_of


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int) -> torch.Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


@dataclass(frozen=True)
class PromptOrder:
    """Batches count on from one epoch to the next. Prompts that fill no whole batch sit an epoch out."""

    count: int
    per_batch: int
    seed: int
    is_shuffled: bool

    @property
    def batches_per_epoch(self) -> int:
        return self.count // self.per_batch

    def of_batch(self, number: int) -> Sequence[int]:
        """The first epoch is TRL's. Its later ones carry a generator on, which a resumed run has lost."""
        epoch, index = divmod(number, self.batches_per_epoch)
        start, end = index * self.per_batch, (index + 1) * self.per_batch
        return (
            _shuffled(self.count, self.seed + epoch)[start:end].tolist()
            if self.is_shuffled
            else range(start, end)
        )

    def replacements(self, number: int, round_: int) -> Sequence[int]:
        """For dynamic sampling. They come from all the data, and leave the epoch's order as it is."""
        return random.Random(seed_of(self.seed, number, round_)).sample(range(self.count), self.per_batch)
