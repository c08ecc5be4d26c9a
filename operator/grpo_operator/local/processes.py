"""A container as a process."""

import contextlib
import math
import os
import signal
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path

import psutil

from grpo_api.base import Json
from grpo_api.reports import MAX_RESULT_BYTES
from grpo_operator.local.containers import Launch
from grpo_operator.local.orphans import end_with_parent

_LOG_TAIL_BYTES = 2048  # as much as the kubelet takes


class Process:
    def __init__(self, name: str, launch: Launch, *, cwd: Path, log: Path, result: Path, lock: int) -> None:
        """It holds `lock`, so that the run's folder stays taken for as long as any of its processes lives."""
        self.name, self._log, self._result = name, log, result
        self._ended: Json | None = None
        self._kill_time: float | None = None
        log.parent.mkdir(parents=True, exist_ok=True)
        result.write_bytes(b"")
        with log.open("ab") as output:
            try:
                self._popen = subprocess.Popen(
                    launch.command,
                    env=launch.env,
                    cwd=cwd,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock],
                    start_new_session=True,
                    preexec_fn=end_with_parent,
                )
            except OSError as error:
                output.write(f"Cannot start {launch.command[0]}: {error.strerror}\n".encode())
                output.flush()
                self._ended = self._termination(128)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, number)

    def stop(self, grace_seconds: float) -> None:
        """Asks it to end. A later look at `ended` kills it once the grace period is over."""
        if self.ended is None:
            if self._kill_time is None:
                self._signal(signal.SIGTERM)
            self._kill_time = min(time.monotonic() + grace_seconds, self._kill_time or math.inf)

    def _kill(self) -> None:
        # torchrun gives each rank a session of its own, and here no container ends them along with it.
        with contextlib.suppress(psutil.Error):
            for descendant in psutil.Process(self._popen.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
        self._signal(signal.SIGKILL)

    @property
    def ended(self) -> Json | None:
        """The kubelet's `terminated` state, once there is one."""
        if self._ended is None:
            if (code := self._popen.poll()) is not None:
                self._signal(signal.SIGKILL)  # nothing outlives a container's first process
                self._ended = self._termination(code if code >= 0 else 128 - code)
            elif self._kill_time is not None and time.monotonic() > self._kill_time:
                self._kill()
        return self._ended

    def _termination(self, code: int) -> Json:
        message = self._result.read_bytes()[:MAX_RESULT_BYTES]
        if code and not message:
            with self._log.open("rb") as log:
                log.seek(max(self._log.stat().st_size - _LOG_TAIL_BYTES, 0))
                message = log.read()
        return {
            "exitCode": code,
            "message": message.decode(errors="replace"),
            "finishedAt": datetime.now(UTC).isoformat(),
        }

    def status(self) -> Json:
        return {"name": self.name, "state": {"terminated": self.ended} if self.ended else {"running": {}}}
