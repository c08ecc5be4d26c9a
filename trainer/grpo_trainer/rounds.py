"""What every round of sampling needs, be it of completions or of episodes: current weights, and a way out."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from grpo_trainer.progress import Reporter
from grpo_trainer.rollout import Engine
from grpo_trainer.stopping import Abandoned, Stopper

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
