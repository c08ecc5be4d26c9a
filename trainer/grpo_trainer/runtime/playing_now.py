"""Lets a service's client find the episode that has called it, through any code of users."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Protocol


class Waiter(Protocol):
    wait_reason: str | None

    def waiting(self) -> AbstractContextManager[None]:
        """For a wait that is not the model's doing, and so must not run into the episode's time-out."""


EPISODE = ContextVar[Waiter | None]("episode", default=None)


@contextmanager
def waiting(reason: str | None = None) -> Iterator[None]:
    """Stops the clock of the calling episode, if there is one. A long wait shows `reason` in the status."""
    if (episode := EPISODE.get()) is None:
        yield
        return
    with episode.waiting():
        episode.wait_reason = reason or episode.wait_reason
        yield
