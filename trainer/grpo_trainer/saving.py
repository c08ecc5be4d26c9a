"""Decides when to save, and completes a save across ranks."""

import errno
import logging
import math
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from grpo_trainer.background import in_background
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.ranks import Ranks
from grpo_trainer.resuming import foreign_checkpoint
from grpo_trainer.run_folder import STAGED_EXPORT, Checkpoint, RunFolder

logger = logging.getLogger(__name__)

# With less than this left, a write that fails has failed for lack of room.
_FULL_BYTES = 2**20


class ExportWriter(Protocol):
    def write(self, model: Any, folder: Path | None) -> Callable[[], None] | None:
        """Every rank calls this, and one passes a folder. Returns any rest of the work."""


class Saver:
    def __init__(
        self, pod: Pod, folder: RunFolder, exporter: ExportWriter, reporter: Reporter, ranks: Ranks
    ) -> None:
        """Takes over the folder. Every rank then knows the checkpoint to resume from, as `resume_from`."""
        self._settings, self._folder, self._exporter = pod.run.spec.checkpoints, folder, exporter
        self._reporter, self._ranks = reporter, ranks
        self._is_writer = ranks.rank == 0
        self.staging = folder.staging
        self._committing: Future[None] | None = None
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
        self.wait()
        with self._reporter.doing("saving"), self._noticing_a_full_disk():
            self._ranks.wait()  # no rank writes to `staging` while the last save is in it
            yield

    @contextmanager
    def _noticing_a_full_disk(self) -> Iterator[None]:
        try:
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
        """Commits the training state in `staged`, with an export if there is a model.

        Writing the export and flushing it all to the disk go on in the background.
        """
        self._ranks.wait()
        folder = staged / STAGED_EXPORT if self._is_writer else None
        write_export = None if model is None else self._exporter.write(model, folder)

        def commit() -> None:
            with self._noticing_a_full_disk():
                if write_export:
                    write_export()
                self._folder.commit(staged, step, total_steps)
            logger.info("Saved step %d", step)
            self._record()

        self._saved_step = step
        if self._is_writer:
            self._committing = in_background("save", commit)

    def check(self) -> None:
        """Raises what has gone wrong in the background, if anything has."""
        if self._committing and self._committing.done():
            self.wait()

    def wait(self) -> None:
        """Returns once the last save is on the volume."""
        committing, self._committing = self._committing, None
        if committing:
            with self._reporter.doing("saving"):
                committing.result()

    def record(self) -> None:
        """Brings the progress document, and its copy in the folder, up to date with the exports."""
        self.wait()
        self._record()

    def _record(self) -> None:
        if self._is_writer:
            self._reporter.saved(self._folder.exports.present(), self._folder.exports.ever())
            self._folder.keep_report(self._reporter.report())
