"""The diagnosis of a run while it trains."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo_api.findings import Finding
from grpo_api.run_spec import RunSpec
from grpo_trainer.health.diagnosis import diagnose
from grpo_trainer.health.folder import ScoreReader
from grpo_trainer.health.loading import folder_history
from grpo_trainer.health.peak import nearest_to_peak
from grpo_trainer.health.waits import Span
from grpo_trainer.storage.disk import by_step


class Monitor:
    """Diagnoses a run after each step, on rank 0.

    It only reads the run's folder, and finds what `grpo doctor` finds there.
    """

    def __init__(self, run_dir: Path, spec: RunSpec) -> None:
        self._run_dir, self._spec = run_dir, spec
        self._history = folder_history(run_dir, spec)
        self._scores = ScoreReader(run_dir)

    def add(self, step: int, total_steps: int, logs: Mapping[str, Any]) -> list[Finding]:
        """Records the row of one step, even if the folder lacks it yet, and returns the findings."""
        if step <= self._history.step:
            self._history = folder_history(self._run_dir, self._spec, before_step=step)
        self._history.total_steps = total_steps
        self._history.add(step, logs)
        return self.findings()

    def findings(self) -> list[Finding]:
        """What holds now, such as after a resume and before the first new step."""
        self._history.scores = self._scores.read()
        self._history.checkpoints = list(by_step(self._run_dir / "checkpoints"))
        return diagnose(self._history)

    def recent_waits(self) -> Span | None:
        return self._history.waits.recent() if self._history.waits else None

    def nearest_to_peak(self, steps: Sequence[int]) -> int | None:
        """The checkpoint among these that `Collapsed` would advise."""
        return nearest_to_peak(self._history.curve("reward"), steps)
