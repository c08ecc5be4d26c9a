"""Decides when to save, and completes a save across ranks."""

import errno
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from grpo_trainer.exports import Exporter
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.ranks import Ranks
from grpo_trainer.resuming import foreign_checkpoint
from grpo_trainer.run_folder import STAGED_EXPORT, Checkpoint, RunFolder

logger = logging.getLogger(__name__)

# With less than this left, a write that fails has failed for lack of room.
_FULL_BYTES = 2**20


class Saver:
    def __init__(
        self, pod: Pod, folder: RunFolder, exporter: Exporter, reporter: Reporter, ranks: Ranks
    ) -> None:
        """Takes over the folder. Every rank then knows the checkpoint to resume from, as `resume_from`."""
        self._settings, self._folder, self._exporter = pod.run.spec.checkpoints, folder, exporter
        self._reporter, self._ranks = reporter, ranks
        self._is_writer = ranks.rank == 0
        self.staging = folder.staging
        self.resume_from: Checkpoint | None = ranks.gather([folder.take_over()] if self._is_writer else [])[0]
        if self.resume_from is None and pod.resume_dir:
            # One rank chooses, since the other run may still be saving.
            chosen = [foreign_checkpoint(pod.resume_dir, pod.run.spec)] if self._is_writer else []
            self.resume_from = ranks.gather(chosen)[0]
        self._saved_step = self.resume_from.step if self.resume_from else 0
        if self._is_writer:
            folder.exports.note_versions()
        self.record()

    def is_due(self, step: int, total_steps: int, *, cycle_steps: int, is_between_batches: bool) -> bool:
        """`cycle_steps` is the distance between the steps that end with all completions used up."""
        # A checkpoint holds no completions, so one made while they are in use could not resume exactly.
        interval = math.ceil(self._settings.interval(total_steps) / cycle_steps) * cycle_steps
        return step >= total_steps or (is_between_batches and step // interval > self._saved_step // interval)

    def has(self, step: int) -> bool:
        return step <= self._saved_step

    @contextmanager
    def saving(self) -> Iterator[None]:
        try:
            with self._reporter.doing("saving"):
                yield
        except (OSError, RuntimeError, SafetensorError) as error:
            # torch and safetensors each have words of their own for it.
            if shutil.disk_usage(self._folder.root).free > _FULL_BYTES:
                raise
            shutil.rmtree(self.staging, ignore_errors=True)
            raise OSError(
                errno.ENOSPC, "No space left for the checkpoint; those before it are whole"
            ) from error

    def finish(self, staged: Path, model: Any | None, step: int, total_steps: int) -> None:
        """Commits the training state in `staged`, with an export if there is a model."""
        self._ranks.wait()
        if model is not None:
            self._exporter.write(model, staged / STAGED_EXPORT if self._is_writer else None)
        if self._is_writer:
            self._folder.commit(staged, step, total_steps)
            logger.info("Saved step %d", step)
        self._saved_step = step
        self.record()
        self._ranks.wait()

    def record(self) -> None:
        """Brings the progress document, and its copy in the folder, up to date with the exports."""
        if self._is_writer:
            self._reporter.saved(self._folder.exports.present(), self._folder.exports.ever())
            self._folder.keep_report(self._reporter.report())
