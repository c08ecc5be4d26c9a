"""Marks completions one by one as they end, for the rewards that wait on other processes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future

from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.samples import OUTAGE, Mark, Sample
from grpo_trainer.runtime.event_loop import BackgroundLoop

Marks = dict[str, list[Mark]]
"""The marks of some samples, by the reward's label."""

_ROUNDS_AT_ONCE = 8


class EarlyMarks:
    """Grades completions while the rest of their batch is still being generated.

    It is only a head start: what meets an outage or an error here is marked again with its batch.
    """

    def __init__(self, loop: BackgroundLoop, mark: Callable[[Sequence[Sample]], Awaitable[Marks]]) -> None:
        self._loop, self._mark = loop, mark
        self._waiting: dict[int, Sample] = {}
        self._marked: dict[int, dict[str, Mark]] = {}
        self._slots, self._is_given_up = asyncio.Semaphore(_ROUNDS_AT_ONCE), False
        self._rounds: list[Future[None]] = []

    def add(self, at: int, sample: Sample) -> None:
        """Starts to mark a sample. `at` is its position in the batch."""
        self._rounds.append(self._loop.start(self._take(at, sample)))

    async def _take(self, at: int, sample: Sample) -> None:
        self._waiting[at] = sample
        # Whatever piles up while the slots are taken goes in one round.
        async with self._slots:
            taken, self._waiting = self._waiting, {}
            if not taken or self._is_given_up:
                return
            try:
                marks = await self._mark(list(taken.values()))
            except RewardError:
                self._is_given_up = True
                return
        for index, position in enumerate(taken):
            own = {label: values[index] for label, values in marks.items()}
            if OUTAGE in own.values():
                self._is_given_up = True
            else:
                self._marked[position] = own

    def result(self) -> dict[int, dict[str, Mark]]:
        """Waits until all that was added has been tried, and returns the marks by position."""
        for each in self._rounds:
            each.result()
        return self._marked
