"""A sampler for an engine in this process, which advances all its completions by a token at a time."""

import contextlib
import itertools
import queue
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Protocol

from grpo_trainer.core.rollout import Request, Rollout

_IDLE_SECONDS = 0.01
# Episodes whose replies ended together ask again within this, and their prompts can be read in one pass.
_STRAGGLER_SECONDS = 0.003


class Steps(Protocol):
    def add(self, key: str, request: Request) -> None: ...

    def abort(self, key: str) -> None: ...

    def step(self) -> Iterable[tuple[str, Rollout]]:
        """The completions that have just ended."""


class LocalSampler:
    def __init__(self, steps: Steps) -> None:
        self._steps, self._keys = steps, map(str, itertools.count())
        self._arrivals = queue.SimpleQueue[tuple[Request, Future[Rollout]]]()
        self._open: dict[str, Future[Rollout]] = {}
        self._has_answered = False

    def submit(self, request: Request) -> Future[Rollout]:
        self._arrivals.put((request, future := Future[Rollout]()))
        return future

    def pump(self) -> bool:
        patience = _STRAGGLER_SECONDS * self._has_answered if self._open else _IDLE_SECONDS
        with contextlib.suppress(queue.Empty):
            while True:
                request, future = self._arrivals.get(timeout=patience)
                self._open[key := next(self._keys)] = future
                self._steps.add(key, request)
                patience = _STRAGGLER_SECONDS
        self._abort([key for key, future in self._open.items() if future.cancelled()])
        self._has_answered = False
        if not self._open:
            return False
        for key, rollout in self._steps.step():
            self._has_answered = True
            with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                self._open.pop(key).set_result(rollout)
        return True

    def _abort(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._open.pop(key).cancel()
            self._steps.abort(key)

    def close(self) -> None:
        self._abort(list(self._open))
