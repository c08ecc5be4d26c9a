"""What happens around each optimiser step: reporting, the diagnosis, and the decision to save or to stop."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from grpo_api.run_spec import RunSpec
from grpo_trainer.failures import RunFailure
from grpo_trainer.journal import Journal
from grpo_trainer.progress import Reporter, is_finite
from grpo_trainer.ranks import Ranks
from grpo_trainer.saving import Saver
from grpo_trainer.stopping import Stopper


@dataclass(frozen=True)
class Parts:
    """What the trainer works with."""

    spec: RunSpec
    saver: Saver
    reporter: Reporter
    ranks: Ranks
    stopper: Stopper
    journal: Journal | None
    """On rank 0."""


MakeTrainer = Callable[[Path, Any, Parts], Any]
"""Takes the model's folder and TRL's config."""


def _has_finite_weights(model: Any) -> bool:
    trained = (getattr(p, "ds_tensor", p) for p in model.parameters() if p.requires_grad)
    return all(bool(tensor.isfinite().all()) for tensor in trained)


def _adopt_learning_rate(scheduler: Any, rate: float) -> None:
    """A checkpoint brings back the rate that it was trained with, whatever the new run's spec says."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    scheduler.base_lrs = [rate] * len(scheduler.base_lrs)
    for group, shape in zip(scheduler.optimizer.param_groups, scheduler.lr_lambdas, strict=True):
        group |= {"initial_lr": rate, "lr": rate * shape(scheduler.last_epoch)}
    scheduler._last_lr = [group["lr"] for group in scheduler.optimizer.param_groups]


class StepEvents(TrainerCallback):  # type: ignore[misc]
    def __init__(
        self, parts: Parts, cycle_steps: int = 1, is_between_batches: Callable[[], bool] = lambda: True
    ) -> None:
        """`cycle_steps` is the distance between the steps that end with their batch used up."""
        self._parts, self._cycle_steps, self._is_between_batches = parts, cycle_steps, is_between_batches

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        parts, checkpoint = self._parts, self._parts.saver.resume_from
        if checkpoint and checkpoint.is_foreign:
            if state.global_step >= state.max_steps:
                raise RunFailure(
                    "InvalidSpec",
                    f"spec.resumeFrom: the checkpoint is of step {state.global_step}, and this run ends at "
                    f"{state.max_steps}. Steps count on from there: raise training.maxSteps or epochs.",
                )
            _adopt_learning_rate(lr_scheduler, args.learning_rate)
        parts.reporter.started(state.global_step, state.max_steps)
        parts.reporter.now("updating")
        parts.saver.record()
        parts.stopper.listen()

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._parts.reporter.beat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._parts.saver.check()
        control.should_save = self._parts.saver.is_due(
            state.global_step,
            state.max_steps,
            cycle_steps=self._cycle_steps,
            is_between_batches=self._is_between_batches(),
        )

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], model: Any, **_: Any) -> None:
        """Comes before the step's save, so diverged weights are not saved."""
        if "loss" not in logs:  # the closing summary has none
            return
        parts, step = self._parts, state.global_step
        is_suspect = control.should_save or not all(is_finite(logs.get(k, 0)) for k in ("loss", "grad_norm"))
        is_broken = any(parts.ranks.gather([is_suspect and not _has_finite_weights(model)]))
        row = logs | ({"nonfinite_weights": 1} if is_broken else {})
        (finding,) = parts.ranks.gather(
            [parts.journal.step(step, state.max_steps, row)] if parts.journal else []
        )
        if finding and (is_broken or parts.spec.health.on_divergence == "Stop"):
            parts.saver.record()
            parts.ranks.wait()  # the first rank to end would cut short a save that is under way
            raise RunFailure("Diverged", finding.message)
