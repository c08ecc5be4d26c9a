"""The checkpoint that a run goes on from."""

from pathlib import Path

from grpo_api.preflight import Check
from grpo_api.run_spec import RunSpec
from grpo_trainer.preflight.verdicts import passed, warning
from grpo_trainer.runtime.pinning import local_data_pins
from grpo_trainer.storage.resuming import foreign_checkpoint


def check_resume(spec: RunSpec, folder: Path, total_steps: int | None) -> Check:
    checkpoint = foreign_checkpoint(folder, spec, local_data_pins(spec))
    if total_steps is not None and spec.training.max_steps is None:
        total_steps += checkpoint.data_start_step
    if total_steps is not None and checkpoint.step >= total_steps:
        message = (
            f"spec.resumeFrom: the checkpoint is of step {checkpoint.step:,}, and this run ends at step "
            f"{total_steps:,}. Raise spec.training.maxSteps or epochs."
        )
        return warning("resume", "NothingLeft", message)
    message = f"Training goes on after step {checkpoint.step:,}, from {checkpoint.path}."
    if checkpoint.data_start_step == checkpoint.step:
        message += " The data is not that run's, so it is read from its start."
    return passed("resume", message)
