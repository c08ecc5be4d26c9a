"""Saving as the run's folder wants it, and resuming that runs no code, for any of TRL's trainers."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

from transformers import Trainer

from grpo_trainer.runtime.saving import Due
from grpo_trainer.storage.safe_loading import data_only
from grpo_trainer.trl_adapter.reference_weights import restore_reference, save_reference
from grpo_trainer.trl_adapter.steps import Parts, StepEvents


class SavingTrainer(Trainer):  # type: ignore[misc]
    """Comes before TRL's trainer among the bases."""

    _parts: Parts

    def create_model_card(self, *_: Any, **__: Any) -> None:
        """TRL would write a README into the run's folder at each save."""

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        with data_only(checkpoint):
            super()._load_from_checkpoint(checkpoint, model)

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        """It loads DeepSpeed's shards, the optimiser and the schedule."""
        with data_only(checkpoint, is_sharded=self.is_deepspeed_enabled) if checkpoint else nullcontext():
            return super()._prepare_for_training(max_steps, loader, checkpoint)

    def _load_rng_state(self, checkpoint: str) -> None:
        with data_only(checkpoint):
            super()._load_rng_state(checkpoint)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._parts.saver.staging)

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        # DeepSpeed resumes from its own shards, and gathering a second copy would cost rank 0 a whole model.
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        if not self.is_deepspeed_enabled:
            super().save_model(output_dir, _internal_call)
            # Nothing reads this pickle of TRL's settings, and it would keep any token among them.
            Path(output_dir, "training_args.bin").unlink(missing_ok=True)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Epochs are those of this run's data, so they follow any steps that were taken on other data."""
        *others, total_steps = super().set_initial_training_values(args, dataloader)
        return (
            *others,
            total_steps if args.max_steps > 0 else total_steps + self._parts.saver.data_start_step,
        )

    def _init_training_state(self, max_steps: int, steps_per_epoch: int, *others: Any) -> tuple[int, int]:
        """Returns the epochs that are done, and the micro-batches that are done of the next."""
        place: tuple[int, int] = super()._init_training_state(max_steps, steps_per_epoch, *others)
        if not (start := self._parts.saver.data_start_step):
            return place
        epochs, steps = divmod(self.state.global_step - start, steps_per_epoch)
        self.state.epoch = epochs + steps / steps_per_epoch
        return epochs, 0 if self.args.ignore_data_skip else steps * self.args.gradient_accumulation_steps

    def _moving_reference(self) -> Any:
        """None unless training changes the reference model."""
        is_moving = getattr(self.args, "sync_ref_model", False)
        return self.accelerator.unwrap_model(self.ref_model) if is_moving else None

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if (reference := self._moving_reference()) is not None:
            restore_reference(reference, Path(checkpoint), self._parts.ranks.rank)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        (events,) = (each for each in self.callback_handler.callbacks if isinstance(each, StepEvents))
        self._save_state(model, with_export=events.due is Due.CHECKPOINT_AND_EXPORT)

    def _save_state(self, model: Any, *, with_export: bool) -> None:
        step, saver = self.state.global_step, self._parts.saver
        with saver.saving():
            super()._save_checkpoint(model, None)
            staged = saver.staging / f"checkpoint-{step}"
            if (reference := self._moving_reference()) is not None:
                save_reference(reference, staged, self._parts.ranks.rank)
            saver.finish(staged, self.model if with_export else None, step, self.state.max_steps)

    def _save_and_stop(self) -> NoReturn:
        step = self.state.global_step
        if not self._parts.saver.has(step):
            self._save_state(self.model_wrapped, with_export=False)
        self._parts.stop(step)
