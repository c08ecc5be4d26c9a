"""TRL's SFTTrainer, with our saving and stopping. The data's preparation and the loss stay TRL's."""

from pathlib import Path
from typing import Any

import jinja2
from transformers import PrinterCallback
from trl import SFTConfig, SFTTrainer

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.trl_adapter.checkpoints import SavingTrainer
from grpo_trainer.trl_adapter.config import lora_config
from grpo_trainer.trl_adapter.steps import Parts, StepEvents


class SupervisedTrainer(SavingTrainer, SFTTrainer):  # type: ignore[misc]
    def __init__(
        self, model_dir: Path, tokenizer: Any, config: SFTConfig, parts: Parts, examples: Any
    ) -> None:
        self._parts = parts
        try:
            super().__init__(
                model=str(model_dir),
                args=config,
                train_dataset=examples,
                processing_class=tokenizer,
                peft_config=lora_config(parts.spec.training.lora),
                callbacks=[StepEvents(parts)],
            )
        except (ValueError, ImportError, NotImplementedError, jinja2.TemplateError) as error:
            raise RunFailure("InvalidSpec", f"The trainer cannot be set up: {error}") from error
        if not len(self.train_dataset):
            raise RunFailure(
                "EmptyDataset",
                "No example has any of its answer within spec.sequences.maxTokens. Raise that.",
            )
        self.remove_callback(PrinterCallback)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        """Follows each step, where a checkpoint resumes exactly."""
        super()._maybe_log_save_evaluate(*arguments, **options)
        if self._parts.stopper.is_agreed() and self.state.global_step < self.state.max_steps:
            self._save_and_stop()
