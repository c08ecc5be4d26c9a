"""A wait for a service that is down: who hears of it, and how long it may last."""

import time
from collections.abc import Callable
from typing import Self

OnWait = Callable[[str | None], None]
"""It is called with the reason during a wait, and with None when that is over."""


class OutageWait:
    """This keeps the clock of a wait. When to try again is for each service's client to say.

    `giving_up` makes the error of a wait that has lasted `limit_seconds`, from its reason. With no limit it
    lasts for ever. Leaving the `with` block ends a wait.
    """

    def __init__(
        self, on_wait: OnWait, limit_seconds: float | None, giving_up: Callable[[str], Exception]
    ) -> None:
        self._on_wait, self._limit, self._giving_up = on_wait, limit_seconds, giving_up
        self._since: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def report(self, reason: str) -> None:
        """Says that the service is down, or still is. Raises once the limit is reached."""
        now = time.monotonic()
        since = now if self._since is None else self._since
        if self._limit is not None and now - since >= self._limit:
            raise self._giving_up(reason) from None
        self._since = since
        self._on_wait(reason)

    def end(self) -> None:
        """Says that the service has answered. The next outage has the whole limit again."""
        if self._since is not None:
            self._since = None
            self._on_wait(None)
