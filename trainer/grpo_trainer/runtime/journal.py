"""What rank 0 notes of each attempt and step: in the log, the run's folder and the progress document."""

import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from grpo_api.contract import TIMESHEET_FILE
from grpo_api.errors import Outage
from grpo_api.findings import Finding
from grpo_api.goodput import Timesheet
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.redaction import known_secrets, without_values
from grpo_api.run import Run
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.numbers import is_finite
from grpo_trainer.health import Monitor
from grpo_trainer.health.folder import read_timesheet
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.tracking import Log, open_trackers
from grpo_trainer.storage.disk import replace_text
from grpo_trainer.storage.run_folder import RunFolder, Superseded

logger = logging.getLogger(__name__)

_LOGGED = ("reward", "loss", "grad_norm", "kl", "completions/mean_length", "step_time")
_SAMPLED_STEPS, _SAMPLE_CHARS = 50, 8000


def _ends(text: str) -> str:
    text, half = without_values(text, known_secrets()), _SAMPLE_CHARS // 2
    return text if len(text) <= _SAMPLE_CHARS else f"{text[:half]}\n[…]\n{text[-half:]}"


class Journal:
    def __init__(self, run: Run, folder: RunFolder, reporter: Reporter, *, resumed_step: int) -> None:
        """Comes after the folder has been taken over, and holds only the steps that stand."""
        self._run, self._spec, self._folder, self._reporter = run, run.spec, folder, reporter
        self._trackers: list[Log] = []
        self._next_sample = 0.0
        self._tokens: float | None = None if resumed_step else 0
        stored = without_literal_secrets(run.model_copy(update={"status": None}).to_json())
        replace_text(folder.root / "spec.json", json.dumps(stored))
        previous = run.status and run.status.last_interruption
        start = {"time": datetime.now(UTC).isoformat(), "resumedStep": resumed_step}
        folder.append(
            "attempts.jsonl",
            {"attempt": folder.attempt, **start, "previous": previous and previous.to_json()},
        )
        for row in folder.metrics():
            reporter.count_times(row)
            reporter.count_reward(row)
        reporter.timekeeper.take_over(read_timesheet(folder.root), folder.metrics())
        self._keeping = threading.Lock()
        reporter.timekeeper.keep = self._keep_timesheet
        reporter.keep_time()
        self.monitor = Monitor(folder.root, run.spec)
        reporter.waited(self.monitor.recent_waits())

    def _keep_timesheet(self, sheet: Timesheet) -> None:
        # What keeps it from being written also meets the next step or save, which reports it.
        with self._keeping, suppress(OSError, Outage, Superseded):
            self._folder.keep(TIMESHEET_FILE, sheet)

    @contextmanager
    def tracking(self, first_step: int) -> Iterator[None]:
        """Within it, each step also goes to the trackers that spec.logging names."""
        with ExitStack() as stack:
            self._trackers = open_trackers(self._run, self._folder.root, first_step, stack)
            yield

    def step(self, step: int, total_steps: int, logs: Mapping[str, Any]) -> Finding | None:
        """Returns the finding that the run has diverged, if it has."""
        row = {
            **logs,
            **self._reporter.take_times(),
            **self._reporter.timekeeper.end_step(step),
            **self._reporter.take_outage(),
            "attempt": self._folder.attempt,
            "timestamp": round(time.time(), 3),
        }
        self._folder.log_metrics(step, row)
        for log in self._trackers:
            log(step, logs)
        self._reporter.count_times(row)
        self._reporter.count_reward(row)
        self._reporter.stepped(step, logs, generated_tokens=self._new_tokens(logs))
        shown = [f"{name} {logs[name]:.4g}" for name in _LOGGED if isinstance(logs.get(name), float)]
        logger.info("Step %d: %s", step, ", ".join(shown))
        findings = self.monitor.add(step, total_steps, row)
        self._reporter.waited(self.monitor.recent_waits())
        self._reporter.diagnosed(findings)
        return next((finding for finding in findings if finding.reason == "Diverged"), None)

    def _new_tokens(self, logs: Mapping[str, Any]) -> float:
        if isinstance(self._spec, GRPORunSpec):
            length = logs.get("completions/mean_length", 0)
            return float(length * self._spec.batch_size) if is_finite(length) else 0
        before, self._tokens = self._tokens, logs.get("num_tokens", 0)
        return 0 if before is None else float(logs.get("num_tokens", 0) - before)

    def sample(
        self,
        step: int,
        total_steps: int,
        graded: Sequence[tuple[str, str, Mapping[str, float | None]]],
        facts: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        """Keeps a few prompts with a completion and its rewards, from steps spread over the run.

        `facts` has further fields for each one's row, such as its group. They are not redacted.
        """
        if step >= self._next_sample:
            self._next_sample = step + total_steps / _SAMPLED_STEPS
            for (prompt, completion, rewards), own in zip(graded, facts or [{}] * len(graded), strict=True):
                texts = {"prompt": _ends(prompt), "completion": _ends(completion)}
                self._folder.append("samples.jsonl", {"step": step, **own, **texts, "rewards": rewards})
