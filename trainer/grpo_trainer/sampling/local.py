"""A sampler for an engine in this process, which advances all its completions by a token at a time."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Protocol

from grpo_trainer.core.rollout import Request, Rollout

_IDLE_SECONDS = 0.01
# Episodes whose replies ended together ask again within this, and their prompts can be read in one pass.
_STRAGGLER_SECONDS = 0.003


class Steps(Protocol):
    """Holds a batch of completions, each under a key, and advances them."""

    def add(self, key: str, request: Request) -> None: ...

    def abort(self, key: str) -> None: ...

    def step(self) -> Iterable[tuple[str, Rollout]]:
        """Makes a token for each completion, and gives those that have just ended."""


class LocalSampler:
    """Takes one step in each `pump`, where `on_token` and the callbacks of its futures also run.

    With `for_episodes` it waits a moment for further requests whenever some have come or ended.
    """

    def __init__(
        self, steps: Steps, on_token: Callable[[], None] = lambda: None, *, for_episodes: bool = True
    ) -> None:
        self._steps, self._on_token, self._keys = steps, on_token, map(str, itertools.count())
        self._straggler_seconds = _STRAGGLER_SECONDS if for_episodes else 0
        self._arrivals = queue.SimpleQueue[tuple[Request, Future[Rollout]]]()
        self._open: dict[str, Future[Rollout]] = {}
        self._has_answered = False

    def submit(self, request: Request) -> Future[Rollout]:
        self._arrivals.put((request, future := Future[Rollout]()))
        return future

    def pump(self) -> bool:
        self._add_arrivals()
        self._abort([key for key, future in self._open.items() if future.cancelled()])
        self._has_answered = False
        if not self._open:
            return False
        self._on_token()
        for key, rollout in self._steps.step():
            self._has_answered = True
            with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
                self._open.pop(key).set_result(rollout)
        return True

    def _add_arrivals(self) -> None:
        timeout = self._straggler_seconds if self._has_answered else 0
        if not self._open:
            timeout = _IDLE_SECONDS
        with contextlib.suppress(queue.Empty):
            while True:
                request, future = self._arrivals.get(timeout=timeout)
                self._steps.add(key := next(self._keys), request)
                self._open[key] = future
                timeout = self._straggler_seconds

    def _abort(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._open.pop(key).cancel()
            self._steps.abort(key)

    def close(self) -> None:
        """Cancels every request that has not ended."""
        self._abort(list(self._open))
        while not self._arrivals.empty():
            self._arrivals.get()[1].cancel()
