"""A container that is started again whenever it ends, as the kubelet does with sidecars and servers."""

import time
from collections.abc import Callable

from grpo_api.base import Json
from grpo_operator.local.processes import Process

# The kubelet's. After a life of `_RESET_SECONDS`, the next restart is again immediate.
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS, _RESET_SECONDS = 10, 300, 600


class Restarting:
    """It acts when it is looked at, as a `Process` does."""

    def __init__(self, start: Callable[[], Process], clock: Callable[[], float] = time.monotonic) -> None:
        self._start, self._clock = start, clock
        self._process, self._start_time = start(), clock()
        self.restarts, self._backoff_seconds, self._is_stopped = 0, 0, False
        self.last_ending: Json | None = None
        self._restart_time: float | None = None

    def stop(self, grace_seconds: float) -> None:
        self._is_stopped = True
        self._process.stop(grace_seconds)

    @property
    def ended(self) -> Json | None:
        """The kubelet's `terminated` state, once it has been stopped and has ended."""
        return self._process.ended if self._is_stopped else None

    def _restart_if_due(self) -> None:
        if self._is_stopped or self._process.ended is None:
            return
        now = self._clock()
        if self._restart_time is None:
            wait = 0 if now - self._start_time > _RESET_SECONDS else self._backoff_seconds
            self.last_ending, self._restart_time = self._process.ended, now + wait
            self._backoff_seconds = min(2 * wait or _FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
        if now >= self._restart_time:
            self._process, self._start_time, self._restart_time = self._start(), now, None
            self.restarts += 1

    def status(self) -> Json:
        self._restart_if_due()
        status = self._process.status() | {"restartCount": self.restarts}
        if self._restart_time is not None and not self._is_stopped:
            status["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
        return status | ({"lastState": {"terminated": self.last_ending}} if self.last_ending else {})
