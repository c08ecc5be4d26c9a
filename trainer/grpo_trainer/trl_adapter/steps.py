"""What happens around each optimiser step: reporting, the diagnosis, and the decision to save or to stop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from grpo_api.language_spec import LanguageRunSpec
from grpo_trainer.runtime.attempt import Attempt
from grpo_trainer.runtime.saving import Due

Parts = Attempt[LanguageRunSpec]
MakeTrainer = Callable[[Path, Any, Parts], Any]
"""Takes the model's folder and TRL's config."""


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
        self.due = Due.NOTHING
        """What is to be saved after the newest step."""

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any, **_: Any) -> None:
        checkpoint = self._parts.saver.resume_from
        if checkpoint and checkpoint.is_foreign:
            _adopt_learning_rate(lr_scheduler, args.learning_rate)
        self._parts.begin(state.global_step, state.max_steps)

    def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._parts.reporter.beat()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._parts.saver.check()
        self.due = self._parts.saver.due(
            state.global_step,
            state.max_steps,
            cycle_steps=self._cycle_steps,
            is_between_batches=self._is_between_batches(),
        )
        control.should_save = self.due is not Due.NOTHING

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], model: Any, **_: Any) -> None:
        if "loss" not in logs:  # the closing summary has none
            return
        self._parts.note_step(state.global_step, state.max_steps, logs, model, will_save=control.should_save)
