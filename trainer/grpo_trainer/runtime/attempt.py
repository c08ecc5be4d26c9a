"""One rank's attempt at a run, whatever it trains: where it resumes, what it notes, and how it ends."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, NoReturn, Self, TypeVar

import torch
import torch.distributed as dist

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.core.numbers import is_finite
from grpo_trainer.runtime.journal import Journal
from grpo_trainer.runtime.pace import Comparison, LayerTimer
from grpo_trainer.runtime.pinning import pin_inputs, with_pins
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.saving import ExportWriter, Saver
from grpo_trainer.runtime.stopping import Stopper
from grpo_trainer.storage.shards import own_part

logger = logging.getLogger(__name__)

Spec = TypeVar("Spec", bound=RunSpec)


def pinned_spec(pod: Pod, spec: Spec, ranks: Ranks) -> Spec:
    """The spec that every rank loads the model and the data from. Rank 0 makes or checks the pins."""
    if pod.stored:
        pod.stored.arrive(ranks)
    found = []
    if ranks.rank == 0:
        pod.folder().check_formats()
        found.append(pin_inputs(spec, pod.run_dir, pod.resume_dir))
    return with_pins(spec, *ranks.gather(found)[0])


def _has_finite_weights(model: Any) -> bool:
    trained = (own_part(p) for p in model.parameters() if p.requires_grad)
    return all(bool(torch.stack(part.aminmax()).isfinite().all()) for part in trained if part.numel())


@dataclass(frozen=True)
class Attempt(Generic[Spec]):
    """Every rank calls each method."""

    spec: Spec
    saver: Saver
    reporter: Reporter
    ranks: Ranks
    stopper: Stopper
    journal: Journal | None
    """On rank 0."""
    _timer: LayerTimer = field(default_factory=LayerTimer)
    _comparison: Comparison = field(default_factory=Comparison)

    @classmethod
    def take_over(cls, pod: Pod, spec: Spec, reporter: Reporter, exporter: ExportWriter) -> Self:
        """Comes after the ranks have joined each other."""
        ranks, folder = Ranks(), pod.folder()
        saver = Saver(pod, folder, exporter, reporter, ranks)
        checkpoint = saver.resume_from
        step = checkpoint.step if checkpoint else 0
        journal = Journal(pod.run, folder, reporter, resumed_step=step) if ranks.rank == 0 else None
        if journal:
            saver.choose_spared = journal.monitor.nearest_to_peak
        if checkpoint:
            logger.info("Resuming after step %d", step)
            reporter.started(step, checkpoint.total_steps)
        return cls(spec, saver, reporter, ranks, Stopper(ranks, reporter), journal)

    @property
    def has_steps_left(self) -> bool:
        checkpoint = self.saver.resume_from
        return checkpoint is None or checkpoint.is_foreign or checkpoint.step < checkpoint.total_steps

    @contextmanager
    def training(self, step: int, total_steps: int) -> Iterator[None]:
        """Surrounds all the steps that follow `step`."""
        checkpoint = self.saver.resume_from
        if checkpoint and checkpoint.is_foreign and step >= total_steps:
            has_epochs = isinstance(self.spec, LanguageRunSpec)
            knobs = "training.maxSteps or epochs" if has_epochs else "training.maxSteps"
            raise RunFailure(
                "InvalidSpec",
                f"spec.resumeFrom: the checkpoint is of step {step}, and this run ends at "
                f"{total_steps}. Steps count on from there: raise {knobs}.",
            )
        self.reporter.started(step, total_steps)
        self.reporter.now("updating")
        self.saver.record()
        self.saver.start_clock()
        self.stopper.listen()
        with self.journal.tracking(step + 1) if self.journal else nullcontext():
            try:
                yield
            finally:  # whatever has ended training, a save that is under way is worth finishing
                self._timer.stop()
                self.saver.wait()
                self.reporter.keep_time()

    def note_step(
        self, step: int, total_steps: int, logs: Mapping[str, Any], model: Any, *, will_save: bool
    ) -> None:
        """Comes before the step's save, so diverged weights are not saved."""
        is_suspect = will_save or not all(is_finite(logs.get(k, 0)) for k in ("loss", "grad_norm"))
        pace = self._timer.take(model) if self.ranks.size > 1 else (0.0, 0.0)
        shares = self.ranks.gather([(is_suspect and not _has_finite_weights(model), pace)])
        is_broken = any(broken for broken, _ in shares)
        if self.journal:
            self.reporter.compared(self._comparison.add([pace for _, pace in shares]))
        row = {**logs, **({"nonfinite_weights": 1} if is_broken else {})}
        (finding,) = self.ranks.gather([self.journal.step(step, total_steps, row)] if self.journal else [])
        if finding and (is_broken or self.spec.health.on_divergence == "Stop"):
            self.saver.record()
            self.ranks.wait()  # the first rank to end would cut short a save that is under way
            raise RunFailure("Diverged", finding.message)

    def stop(self, step: int) -> NoReturn:
        """Comes after a save of that step has been started."""
        self.saver.wait()
        self.reporter.keep_time()
        self.ranks.wait()  # the first rank to end takes the others with it
        raise Terminated(f"Stopped by SIGTERM after step {step}, with no step lost.")

    def end(self) -> None:
        self.reporter.now("done")
        self.saver.wait()
        if self.journal:  # the last save may have pruned a checkpoint that a finding names
            self.reporter.diagnosed(self.journal.monitor.findings())
        self.saver.record()
        self.reporter.keep_time()
        self.ranks.wait()
        if dist.is_initialized():
            dist.destroy_process_group()
