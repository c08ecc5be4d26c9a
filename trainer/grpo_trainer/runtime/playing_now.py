"""Lets a service's client find the episode that has called it, through any code of users."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol


class Waiter(Protocol):
    wait_reason: str | None

    def waiting(self) -> AbstractContextManager[None]:
        """For a wait that is not the model's doing, and so must not run into the episode's time-out."""


EPISODE = ContextVar[Waiter | None]("episode", default=None)
