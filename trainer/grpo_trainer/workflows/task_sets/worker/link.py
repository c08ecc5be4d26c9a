"""The worker's end of the pipes to the trainer."""

import asyncio
import itertools
import os
import pickle
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from grpo_trainer.rewards.custom.protocol import LENGTH_BYTES, framed
from grpo_trainer.workflows.task_sets.protocol import Answer, Ask, Complete, UseSession


class Link:
    """It takes standard input and output for itself. What the task set prints goes to standard error."""

    def __init__(self) -> None:
        self._in, self._out = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}

    def send(self, message: object) -> None:
        self._out.write(framed(message))
        self._out.flush()

    def receive(self) -> object:
        """Gives None once the trainer has closed the pipe."""
        data = self._in.read(int.from_bytes(self._in.read(LENGTH_BYTES)))
        return pickle.loads(data) if data else None

    def listen(self, on_message: Callable[[object], None]) -> None:
        """Has the running loop call `on_message` with all that is no answer, and last with None."""
        loop = asyncio.get_running_loop()

        def take(message: object) -> None:
            if not isinstance(message, Answer):
                on_message(message)
            elif (waiting := self._answers.get(message.number)) and not waiting.done():
                waiting.set_result(message.value)

        def read() -> None:
            while (message := self.receive()) is not None:
                loop.call_soon_threadsafe(take, message)
            loop.call_soon_threadsafe(on_message, None)

        threading.Thread(target=read, daemon=True).start()

    async def ask(self, episode: int, request: Complete | UseSession) -> Any:
        number = next(self._numbers)
        self._answers[number] = asyncio.get_running_loop().create_future()
        try:
            self.send(Ask(episode, number, request))
            return await self._answers[number]
        finally:
            del self._answers[number]


@dataclass(eq=False)
class Playing:
    """An episode in progress."""

    link: Link
    number: int
    errors: dict[str | None, Exception] = field(default_factory=dict)
    """By the id of their trace. That of the code around the agents is under None."""
    is_over: bool = False

    async def ask(self, request: Complete | UseSession) -> Any:
        if self.is_over:  # the trainer would not answer
            raise asyncio.CancelledError
        return await self.link.ask(self.number, request)


PLAYING = ContextVar[Playing]("playing")
"""For our runtime, which `verifiers` makes itself."""
