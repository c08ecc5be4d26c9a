"""Decides when to save, and completes a save across ranks."""

import errno
import logging
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError

from grpo_api.pins import read_dataset_pins
from grpo_api.run_spec import RunSpec
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.save_clock import SaveClock
from grpo_trainer.storage.resuming import foreign_checkpoint
from grpo_trainer.storage.run_folder import STAGED_EXPORT, Checkpoint, RunFolder

logger = logging.getLogger(__name__)

# With less than this left, a write that fails has failed for lack of room.
_FULL_BYTES = 2**20


class ExportWriter(Protocol):
    def write(self, model: Any, folder: Path | None) -> Callable[[], None] | None:
        """Every rank calls this, and one passes a folder. Returns any rest of the work."""


class Due(Enum):
    """What is to be saved after a step."""

    NOTHING = auto()
    CHECKPOINT = auto()
    CHECKPOINT_AND_EXPORT = auto()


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
        self.choose_spared: Callable[[Sequence[int]], int | None] = lambda _: None
        """Takes the steps of all checkpoints, and gives one that is not to be pruned."""
        self.start_clock()
        self.resume_from: Checkpoint | None = ranks.gather([folder.take_over()] if self._is_writer else [])[0]
        if self.resume_from is None and pod.resume_dir:
            # One rank chooses, since the other run may still be saving.
            chosen = [self._foreign_checkpoint(pod.resume_dir, pod.run.spec)] if self._is_writer else []
            self.resume_from = ranks.gather(chosen)[0]
        self.data_start_step = self.resume_from.data_start_step if self.resume_from else 0
        self._saved_step = self.resume_from.step if self.resume_from else 0
        if self._is_writer:
            folder.exports.note_versions()
        self.record()

    def _foreign_checkpoint(self, folder: Path, spec: RunSpec) -> Checkpoint:
        checkpoint = foreign_checkpoint(folder, spec, read_dataset_pins(self._folder.root, spec.datasets))
        if checkpoint.data_start_step == checkpoint.step:
            logger.info("The data is not that of %s, so it is read from its start", folder)
        return checkpoint

    def start_clock(self) -> None:
        """Comes before the first step, since loading leaves nothing to save."""
        self._clock = SaveClock(self._settings.max_interval_seconds)

    def due(self, step: int, total_steps: int, *, cycle_steps: int, is_between_batches: bool) -> Due:
        """Every rank calls this after each step, and gets the same answer.

        `cycle_steps` is the distance between the steps that end with all completions used up.
        """
        if step >= total_steps:
            return Due.CHECKPOINT_AND_EXPORT
        # A checkpoint holds no completions, so one made while they are in use could not resume exactly.
        if not is_between_batches:
            return Due.NOTHING
        is_late = any(self._ranks.gather([self._clock.is_due()]))
        interval = math.ceil(self._settings.interval(total_steps) / cycle_steps) * cycle_steps
        if step // interval > self._saved_step // interval:
            return Due.CHECKPOINT_AND_EXPORT
        return Due.CHECKPOINT if is_late else Due.NOTHING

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
        spared = self.choose_spared([*self._folder.checkpoint_steps(), step]) if self._is_writer else None

        def commit() -> None:
            with self._noticing_a_full_disk():
                if write_export:
                    write_export()
                self._folder.commit(
                    staged, step, total_steps, data_start_step=self.data_start_step, spared=spared
                )
            logger.info("Saved step %d", step)
            self._record()

        self._saved_step = step
        self._clock.restart()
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
        """Brings the progress document, and its copy in the folder, up to date with what is saved."""
        self.wait()
        self._record()

    def _record(self) -> None:
        if self._is_writer:
            exports, newest = self._folder.exports, max(self._folder.checkpoint_steps(), default=0)
            self._reporter.saved(exports.present(), exports.ever(), checkpoint_step=newest)
            self._folder.keep_report(self._reporter.report())
