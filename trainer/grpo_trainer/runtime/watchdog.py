"""A thread in every rank. It tells rank 0 when work last moved, and keeps stacks and times on the volume."""

import contextlib
import faulthandler
import http.client
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

from grpo_api.contract import stacks_path
from grpo_api.reports import PULSE_PATH, Pulse
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.progress_token import read_token

_RANKS_A_SECOND = 100  # as many pulses as rank 0 is asked to take
_LONGEST_SAMPLE_SECONDS = 60
_TIMESHEET_SECONDS = 5
# More than logging and these samples move between two looks.
_WORK_BYTES = 4 * 2**20


def _bytes_moved() -> int:
    try:
        lines = Path("/proc/self/io").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(("rchar", "wchar", "read_bytes")))


class Watchdog:
    def __init__(self, pod: Pod, reporter: Reporter) -> None:
        self._pod, self._reporter, self._stalls = pod, reporter, pod.run.spec.stalls
        self._file = pod.run_dir / stacks_path(pod.attempt) / f"rank-{pod.rank}.txt"
        self._moved, self._sampled_at = _bytes_moved(), -float("inf")
        self._kept_at = time.monotonic()
        self._token: str | None = None

    def start(self) -> None:
        self._file.parent.mkdir(parents=True, exist_ok=True)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def _watch(self) -> None:
        with self._file.with_suffix(".blocked.txt").open("w") as blocked:
            while True:
                pulse = self._reporter.pulse()
                limit = self._stalls.limit_seconds(pulse.activity)
                # Should native code keep the interpreter's lock, this thread stops too, and that timer fires.
                faulthandler.dump_traceback_later(limit * 0.9, file=blocked)
                self._notice_transfers(pulse)
                self._send(pulse)
                self._keep_time()
                self._sample(pulse, limit)
                time.sleep(max(1, self._pod.world_size / _RANKS_A_SECOND))

    def _keep_time(self) -> None:
        self._reporter.book_time()
        if time.monotonic() - self._kept_at >= _TIMESHEET_SECONDS:
            self._kept_at = time.monotonic()
            self._reporter.keep_time()

    def _notice_transfers(self, pulse: Pulse) -> None:
        """A large download or save is one long call, and is work for as long as its bytes flow."""
        moved = _bytes_moved()
        if pulse.activity in ("loading", "saving", "syncing") and moved - self._moved > _WORK_BYTES:
            self._reporter.beat()
            self._moved = moved
        elif pulse.idle_seconds < 1:
            self._moved = moved

    def _send(self, pulse: Pulse) -> None:
        if self._pod.rank == 0:
            return
        self._token = self._token or read_token(self._pod.run_dir)
        if self._token is None:
            return
        body = pulse.model_dump_json(exclude_none=True).encode()
        connection = http.client.HTTPConnection(*self._pod.leader_address, timeout=2)
        # If rank 0 does not answer, the operator will see that for itself.
        with contextlib.closing(connection), contextlib.suppress(OSError, http.client.HTTPException):
            connection.request("POST", PULSE_PATH, body, {"Authorization": f"Bearer {self._token}"})
            if connection.getresponse().status == http.HTTPStatus.UNAUTHORIZED:
                self._token = None

    def _sample(self, pulse: Pulse, limit: float) -> None:
        """Not just at a stall: a frozen process can write nothing, so its last sample must serve."""
        if time.monotonic() - self._sampled_at < min(limit / 4, _LONGEST_SAMPLE_SECONDS):
            return
        self._sampled_at = time.monotonic()
        draft, now = self._file.with_suffix(".new"), datetime.now(UTC).isoformat(timespec="seconds")
        with contextlib.suppress(OSError):  # a full volume is reported by the save that meets it
            with draft.open("w") as file:
                print(
                    f"Rank {pulse.rank} at {now}: {pulse.activity}, idle for {pulse.idle_seconds} s",
                    file=file,
                    flush=True,
                )
                faulthandler.dump_traceback(file)
            draft.replace(self._file)
