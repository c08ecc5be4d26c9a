"""Rounds of sampling, be it of completions or of episodes: current weights, a way out, and further rounds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from grpo_trainer.core.rollout import Engine
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.stopping import Abandoned, Stopper

T = TypeVar("T")


@dataclass
class Rounds:
    """Every rank makes each call."""

    engine: Engine
    reporter: Reporter
    stopper: Stopper
    stop_if_asked: Callable[[], None]
    """Also where ranks wait for each other, with no time-out."""
    _synced: int | None = None

    def sync(self, version: int) -> None:
        if version != self._synced:
            with self.reporter.doing("syncing"):
                self.engine.sync(version)
            self._synced = version

    def finish(self, sample: Callable[[], T], *, may_abandon: bool) -> T:
        """`sample` does the work, or waits for it. A round is abandoned only for a stop, which follows."""
        with self.reporter.doing("generating"):
            self.stopper.may_abandon = may_abandon
            with contextlib.suppress(Abandoned):
                sampled = sample()
            self.stopper.may_abandon = False
            self.stop_if_asked()
        return sampled


class Refill:
    """Dynamic sampling of a batch. A group that teaches nothing is a gap, for a further round to fill."""

    def __init__(self, max_rounds: int, is_useless: Sequence[bool]) -> None:
        """Takes a verdict on each group of the batch."""
        self._max_rounds, self._rounds, self._drawn = max_rounds, 0, list(is_useless)
        self._gaps = [group for group, is_gap in enumerate(is_useless) if is_gap]

    def rounds(self) -> Iterator[int]:
        """The number of each further round, from 1, for as long as one is needed and allowed."""
        while self._gaps and self._rounds < self._max_rounds:
            self._rounds += 1
            yield self._rounds

    def fill(self, is_useless: Sequence[bool]) -> dict[int, int]:
        """Takes a verdict on each group of a further round. Gives the gap that each of them fills, if any."""
        self._drawn += is_useless
        useful = (group for group, is_passed_over in enumerate(is_useless) if not is_passed_over)
        moves = dict(zip(useful, self._gaps, strict=False))
        del self._gaps[: len(moves)]
        return moves

    @property
    def metrics(self) -> dict[str, float]:
        return {"sampling/extra_rounds": self._rounds, "sampling/equal_groups": fmean(self._drawn)}
