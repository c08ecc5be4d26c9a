"""Decides when to save, and completes a save across ranks."""

import errno
import logging
import math
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safetensors import SafetensorError

from grpo_api.pins import read_dataset_pins
from grpo_api.reports import Failure
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.failures import describe
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.save import Save, side_stream, write
from grpo_trainer.runtime.save_clock import SaveClock
from grpo_trainer.storage.resuming import foreign_checkpoint
from grpo_trainer.storage.run_folder import STAGED_EXPORT, Checkpoint, RunFolder
from grpo_trainer.storage.shares import Entry, write_index

logger = logging.getLogger(__name__)

T = TypeVar("T")

# With less than this left, a write that fails has failed for lack of room.
_FULL_BYTES = 2**20
_NO_SPACE = "No space left for the checkpoint; those before it are whole"
# The large files, of which a rank that resumes may need only some.
_SHARE = re.compile(r"\.distcp$|zero_pp_rank_|^reference/")


class ExportWriter(Protocol):
    def write(self, model: Any, folder: Path, ranks: Ranks) -> Callable[[Ranks], Sequence[str]] | None:
        """Every rank calls this, and then any rest of the work, which names the files that it wrote."""


class Due(Enum):
    """What is to be saved after a step."""

    NOTHING = auto()
    CHECKPOINT = auto()
    CHECKPOINT_AND_EXPORT = auto()


@dataclass(frozen=True)
class _Written:
    """What a rank reports of its part of a save."""

    sizes: dict[str, int]
    entries: list[Entry]


def _error_of(failure: Failure) -> Exception:
    """Ends this rank as the one that has failed ends, since either may be the first to say why."""
    message = f"Rank {failure.rank} could not write its part of the checkpoint. {failure.message}"
    if failure.reason == "DiskFull":
        return OSError(errno.ENOSPC, _NO_SPACE)
    return RuntimeError(message) if failure.is_retryable else RunFailure(failure.reason, message)


class Saver:
    def __init__(
        self, pod: Pod, folder: RunFolder, exporter: ExportWriter, reporter: Reporter, ranks: Ranks
    ) -> None:
        """Takes over the folder. Every rank then knows the checkpoint to resume from, as `resume_from`."""
        self._settings, self._folder, self._exporter = pod.run.spec.checkpoints, folder, exporter
        self._reporter, self._ranks = reporter, ranks
        self._is_writer = ranks.rank == 0
        folder.on_file = reporter.beat  # a large save can take longer than a stall does
        # A group of their own, since the saves' threads talk while the main threads do.
        self._writers, self._ranks_in_pod = Ranks(), pod.run.spec.workers.processes_per_node
        self._is_read = threading.Event()
        self._is_read.set()
        self._committing: Future[None] | None = None
        self.choose_spared: Callable[[Sequence[int]], int | None] = lambda _: None
        """Takes the steps of all checkpoints, and gives one that is not to be pruned."""
        self.start_clock()
        self.resume_from: Checkpoint | None = ranks.gather([folder.take_over()] if self._is_writer else [])[0]
        if self.resume_from is None and pod.resume_dir:
            # One rank chooses, since the other run may still be saving.
            chosen = [self._foreign_checkpoint(pod.resume_dir, pod.run.spec)] if self._is_writer else []
            self.resume_from = ranks.gather(chosen)[0]
        if self.resume_from:
            self.resume_from = folder.local_copy(self.resume_from, lambda name: bool(_SHARE.search(name)))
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
        votes = self._ranks.gather([(self._clock.is_due(), self._clock.is_worthwhile())])
        is_time = any(is_late for is_late, _ in votes) or all(is_worthwhile for _, is_worthwhile in votes)
        interval = math.ceil(self._settings.interval(total_steps) / cycle_steps) * cycle_steps
        if step // interval > self._saved_step // interval:
            return Due.CHECKPOINT_AND_EXPORT
        return Due.CHECKPOINT if is_time else Due.NOTHING

    def has(self, step: int) -> bool:
        return step <= self._saved_step

    @contextmanager
    def saving(self, step: int) -> Iterator[Save]:
        """Gives the save to fill, and to `finish` within this."""
        self.wait()
        with self._holding(), self._freeing_a_full_disk(), self._noticing_a_full_disk():
            self._ranks.wait()  # no rank writes to `staging` while the last save is in it
            save = Save(self._folder.staging / f"checkpoint-{step}")
            save.folder.mkdir(parents=True, exist_ok=True)
            yield save

    @contextmanager
    def _holding(self) -> Iterator[None]:
        began = time.monotonic()
        with self._reporter.doing("saving"):
            yield
        self._clock.held_seconds += time.monotonic() - began

    @contextmanager
    def _noticing_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError, SafetensorError) as error:
            # torch and safetensors each have words of their own for it.
            if shutil.disk_usage(self._folder.root).free > _FULL_BYTES:
                raise
            raise OSError(errno.ENOSPC, _NO_SPACE) from error

    @contextmanager
    def _freeing_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                shutil.rmtree(self._folder.staging, ignore_errors=True)
            raise

    def finish(self, save: Save, model: Any | None, step: int, total_steps: int) -> None:
        """Starts to write the save, with an export if there is a model. It appears once all have written."""
        folder = save.folder / STAGED_EXPORT
        write_export = None if model is None else self._exporter.write(model, folder, self._ranks)
        spared = self.choose_spared([*self._folder.checkpoint_steps(), step]) if self._is_writer else None
        use_side_stream, is_read = side_stream(), threading.Event()

        def write_checkpoint() -> tuple[list[str], list[Entry]]:
            ranks = self._writers
            try:
                use_side_stream()
                return write(
                    save,
                    ranks.rank,
                    ranks.size,
                    ranks_in_pod=self._ranks_in_pod,
                    on_read=is_read.set,
                    on_file=self._reporter.beat,
                )
            finally:
                is_read.set()

        def write_rest(names: list[str], entries: list[Entry]) -> _Written:
            if write_export:
                names += [f"{STAGED_EXPORT}/{name}" for name in write_export(self._writers)]
            return _Written(self._folder.hand_over(save.folder, step, names), entries)

        def commit(written: Sequence[_Written]) -> None:
            if entries := [entry for own in written for entry in own.entries]:
                write_index(entries, save.folder)
            sizes = {name: size for own in written for name, size in own.sizes.items()}
            self._folder.commit(
                save.folder, step, total_steps, sizes, data_start_step=self.data_start_step, spared=spared
            )

        def complete() -> None:
            began = time.monotonic()
            with self._freeing_a_full_disk():
                # In two parts, since a rank that had failed would not come to the export's exchanges.
                names, entries = self._on_all_ranks(write_checkpoint)
                own = self._on_all_ranks(lambda: write_rest(names, entries))
                written = self._writers.send_to_first([own])
                self._clock.writing_seconds = time.monotonic() - began
                if not self._is_writer:
                    return
                with self._noticing_a_full_disk():
                    commit(written)
            logger.info("Saved step %d", step)
            self._record()

        self._saved_step, self._is_read = step, is_read
        self._clock.restart()
        self._committing = in_background("save", complete)

    def _on_all_ranks(self, work: Callable[[], T]) -> T:
        """Returns once every rank has done its own. If one fails, all do, and for its reason."""
        try:
            with self._noticing_a_full_disk():
                written = work()
        except Exception as error:
            self._writers.gather([describe(error, self._writers.rank)])
            raise
        failures: list[Failure] = self._writers.gather([])
        if failures:
            raise _error_of(failures[0])
        return written

    def before_weights_move(self) -> None:
        """Returns once the last save has no more need of the live weights and optimiser."""
        if not self._is_read.is_set():
            with self._holding():
                self._is_read.wait()

    def check(self) -> None:
        """Raises what has gone wrong in the background, if anything has."""
        if self._committing and self._committing.done():
            self.wait()

    def wait(self) -> None:
        """Returns once this rank has done its part of the last save. On rank 0 it has then appeared."""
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
