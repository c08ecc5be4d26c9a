"""Decides when to save, and completes a save across ranks."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo_api.envelope import Checkpoints
from grpo_trainer.exports import Exporter
from grpo_trainer.progress import Reporter
from grpo_trainer.ranks import Ranks
from grpo_trainer.run_folder import STAGED_EXPORT, Checkpoint, RunFolder

logger = logging.getLogger(__name__)

_LOGGED = ("reward", "loss", "grad_norm", "kl", "completions/mean_length", "step_time")


class Saver:
    def __init__(
        self, settings: Checkpoints, folder: RunFolder, exporter: Exporter, reporter: Reporter, ranks: Ranks
    ) -> None:
        """Takes over the folder. Every rank then knows the checkpoint to resume from, as `resume_from`."""
        self._settings, self._folder, self._exporter = settings, folder, exporter
        self._reporter, self._ranks = reporter, ranks
        self._is_writer = ranks.rank == 0
        self.staging = folder.staging
        self.resume_from: Checkpoint | None = ranks.gather([folder.take_over()] if self._is_writer else [])[0]
        self._saved_step = self.resume_from.step if self.resume_from else 0
        if self._is_writer:
            folder.exports.note_versions()
        self.record()

    def is_due(self, step: int, total_steps: int, *, cycle_steps: int, is_between_batches: bool) -> bool:
        """`cycle_steps` is the distance between the steps that end with all completions used up."""
        # A checkpoint holds no completions, so one made while they are in use could not resume exactly.
        interval = math.ceil(self._settings.interval(total_steps) / cycle_steps) * cycle_steps
        return step >= total_steps or (is_between_batches and step // interval > self._saved_step // interval)

    def finish(self, staged: Path, model: Any, step: int, total_steps: int) -> None:
        """Adds the export to the training state in `staged`, and commits both."""
        self._ranks.wait()
        self._exporter.write(model, staged / STAGED_EXPORT if self._is_writer else None)
        if self._is_writer:
            self._folder.commit(staged, step, total_steps)
            logger.info("Saved step %d", step)
        self._saved_step = step
        self.record()
        self._ranks.wait()

    def log_step(self, step: int, logs: Mapping[str, Any]) -> None:
        if self._is_writer:
            self._folder.log_metrics(step, logs)
            shown = [f"{name} {logs[name]:.4g}" for name in _LOGGED if isinstance(logs.get(name), float)]
            logger.info("Step %d: %s", step, ", ".join(shown))

    def record(self) -> None:
        """Brings the progress document, and its copy in the folder, up to date with the exports."""
        if self._is_writer:
            self._reporter.saved(self._folder.exports.present(), self._folder.exports.ever())
            self._folder.keep_report(self._reporter.report())
