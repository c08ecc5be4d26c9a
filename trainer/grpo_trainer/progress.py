"""Keeps the progress document, and serves it to the operator."""

import math
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from grpo_api.reports import PROGRESS_PATH, ProgressReport
from grpo_api.series import Series, pack
from grpo_api.status import MAX_EXPORTS, MAX_MESSAGE_CHARS, MAX_METRICS, Activity, Progress

# Enough to even out steps that generate against steps that reuse completions.
_PACE_STEPS = 32
_HEADLINE_METRICS = (
    "loss",
    "grad_norm",
    "learning_rate",
    "kl",
    "entropy",
    "reward_std",
    "frac_reward_zero_std",
    "completions/mean_length",
    "completions/clipped_ratio",
    "clip_ratio/region_mean",
    "sampling/sampling_logp_difference/mean",
)


def is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _is_headline(name: str) -> bool:
    is_reward = name.startswith("rewards/") and name.endswith("/mean")
    return len(name) <= 256 and (name in _HEADLINE_METRICS or is_reward or name.startswith("grading/"))


class Reporter:
    """Training writes from its own thread; the server reads whole, immutable documents."""

    def __init__(self, attempt: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._attempt = attempt
        self._clock = clock
        self._progress = Progress()
        self._exports: list[int] = []
        self._exported: list[Series] = []
        self._heartbeat = datetime.now(UTC)
        self._step_times: deque[float] = deque(maxlen=_PACE_STEPS + 1)

    def report(self) -> ProgressReport:
        return ProgressReport(
            attempt=self._attempt,
            heartbeat=self._heartbeat,
            progress=self._progress,
            exports=self._exports,
            exported=self._exported,
        )

    def beat(self) -> None:
        self._heartbeat = datetime.now(UTC)

    def _update(self, **fields: Any) -> None:
        self._progress = self._progress.model_copy(update=fields)

    def now(self, activity: Activity) -> None:
        self._update(activity=activity)
        self.beat()

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self._progress.activity
        self.now(activity)
        yield
        self.now(before)

    def waiting(self, reason: str | None) -> None:
        self._update(waiting=reason and reason[:MAX_MESSAGE_CHARS])

    def loaded(self, prompts: int, dropped: int) -> None:
        self._update(prompts=prompts, dropped_prompts=dropped)

    def saved(self, present: Sequence[int], ever: Sequence[int]) -> None:
        self._exports, self._exported = list(present[-MAX_EXPORTS:]), pack(ever)

    def started(self, step: int, total_steps: int) -> None:
        self._step_times.append(self._clock())
        self._update(step=step, total_steps=total_steps)

    def stepped(self, step: int, logs: Mapping[str, Any]) -> None:
        self._step_times.append(self._clock())
        pace = (self._step_times[-1] - self._step_times[0]) / max(len(self._step_times) - 1, 1)
        # A step that reuses completions logs no reward, so the last one stands. A value that is no longer
        # finite goes, since the old one would hide it.
        merged = {**self._progress.metrics, **{name: logs[name] for name in logs if _is_headline(name)}}
        metrics = [(name, float(f"{value:.6g}")) for name, value in merged.items() if is_finite(value)]
        reward = logs.get("reward", self._progress.reward)
        self._update(
            step=step,
            reward=float(f"{reward:.6g}") if is_finite(reward) else None,
            eta_seconds=round(pace * max((self._progress.total_steps or 0) - step, 0)),
            metrics=dict(metrics[:MAX_METRICS]),
        )

    def serve(self, address: tuple[str, int]) -> ThreadingHTTPServer:
        reporter = self

        class Handler(BaseHTTPRequestHandler):
            timeout = 10

            def do_GET(self) -> None:
                if self.path != PROGRESS_PATH:
                    self.send_error(404)
                    return
                body = reporter.report().model_dump_json(exclude_none=True).encode()
                self.send_response(200)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, format: str, *args: Any) -> None:
                """A line for each poll would drown the training log."""

        class Server(ThreadingHTTPServer):
            address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET

        server = Server(address, Handler)
        threading.Thread(target=server.serve_forever, name="progress", daemon=True).start()
        return server
