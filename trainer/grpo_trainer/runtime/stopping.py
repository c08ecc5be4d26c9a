"""Turns SIGTERM into a stop that all ranks agree on, at a point where a checkpoint resumes exactly."""

import os
import random
import signal
import threading
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks


class Abandoned(Exception):
    """Raised inside a generation that is no longer wanted."""


class StopAgreed(Exception):
    """Raised on every rank, at a point where a checkpoint of the last step resumes exactly."""


@dataclass(frozen=True)
class RandomState:
    """The state of this process's global generators of random numbers."""

    python: Any
    numpy: Any
    cpu: torch.Tensor
    gpu: torch.Tensor | None

    @classmethod
    def capture(cls) -> Self:
        gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        return cls(random.getstate(), np.random.get_state(), torch.get_rng_state(), gpu)

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        torch.set_rng_state(self.cpu)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu)


class Stopper:
    def __init__(self, ranks: Ranks, reporter: Reporter) -> None:
        self._ranks, self._beat = ranks, reporter.heartbeat("sampler")
        self._is_asked = False
        self.may_abandon = False
        """True during a generation that starts from a state that can be saved."""

    def listen(self) -> None:
        """Until this is called, SIGTERM ends the process at once: there is nothing to save."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._ask)

    def _ask(self, *_: object) -> None:
        self._is_asked = True
        os.write(2, b"SIGTERM: stopping at the next point where a save resumes exactly\n")

    def on_token(self) -> None:
        """The sampler's heartbeat, and its way out of a generation."""
        self._beat()
        self.check()

    def check(self) -> None:
        if self._is_asked and self.may_abandon:
            raise Abandoned

    def is_agreed(self) -> bool:
        """Every rank calls this. True if any of them has been asked to stop."""
        return any(self._ranks.gather([self._is_asked]))
