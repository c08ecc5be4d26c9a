"""Which slices of which batches make each step.

A batch is cut into slices, and gone through once for each iteration. A step takes `slices_per_step` of them,
or what is left of its epoch. For single answers a slice is one of TRL's micro-batches on every rank. For
episodes it is a whole update.
"""

import math
from dataclasses import dataclass
from itertools import groupby


@dataclass(frozen=True)
class Part:
    """The slices that one batch gives to one step."""

    slices: tuple[int, ...]
    step_size: int
    """The slices of the whole step, from whichever batches."""
    ends_step: bool
    epoch: float
    """How far training is through its data after this part."""


@dataclass(frozen=True)
class Schedule:
    """Steps and batches are counted from the start of the data, and on from one epoch to the next."""

    batches_per_epoch: int
    slices_per_batch: int = 1
    iterations: int = 1
    slices_per_step: int = 1

    @property
    def _uses_per_batch(self) -> int:
        return self.slices_per_batch * self.iterations

    @property
    def _uses_per_epoch(self) -> int:
        return self.batches_per_epoch * self._uses_per_batch

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self._uses_per_epoch / self.slices_per_step)

    def start_after(self, steps: int) -> tuple[int, int]:
        """The batch that the next step begins in, and how many uses of its slices are already done."""
        epoch, step = divmod(steps, self.steps_per_epoch)
        batch, done = divmod(step * self.slices_per_step, self._uses_per_batch)
        return epoch * self.batches_per_epoch + batch, done

    def batches_for(self, steps: int) -> int:
        """The number of batches that so many steps take slices from."""
        batch, done = self.start_after(steps)
        return batch + 1 if done else batch

    def parts(self, batch: int, done: int = 0) -> list[Part]:
        """What a batch gives to each step that it reaches, after the uses that are `done`."""
        epoch, index = divmod(batch, self.batches_per_epoch)
        first = index * self._uses_per_batch
        uses, parts = range(first + done, first + self._uses_per_batch), []
        for step, same_step in groupby(uses, lambda use: use // self.slices_per_step):
            own, start = list(same_step), step * self.slices_per_step
            end = min(start + self.slices_per_step, self._uses_per_epoch)
            parts.append(
                Part(
                    slices=tuple(use % self.slices_per_batch for use in own),
                    step_size=end - start,
                    ends_step=own[-1] + 1 == end,
                    epoch=epoch + (own[-1] + 1) / self._uses_per_epoch,
                )
            )
        return parts
