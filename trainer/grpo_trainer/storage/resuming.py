"""Finds the checkpoint of another run that `spec.resumeFrom` names. That run's folder is only read."""

from pathlib import Path

from grpo_api import formats
from grpo_api.pins import DATASET, Pin, read_pin
from grpo_api.run import differing_fields
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.disk import by_step
from grpo_trainer.storage.run_folder import Checkpoint, whole_marker

# The optimiser's state, its shards and the count of steps hold only under these.
_MUST_MATCH = (
    "model",
    "workers.nodes",
    "workers.gpus",
    "algorithm.iterations",
    "episodes.updates",
    "training.sharding",
    "training.offload",
    "training.lora",
    "training.weightDecay",
    "training.perDeviceBatchSize",
    "training.gradientAccumulationSteps",
)


def _is_same_data(theirs: RunSpec, their_pin: Pin | None, spec: RunSpec, pin: Pin | None) -> bool:
    """Whether the same rows are used. Pins tell that of a file that has moved, or was changed in place."""
    if theirs.dataset is None or spec.dataset is None:
        return theirs.dataset is spec.dataset
    if not (their_pin and pin):
        return theirs.dataset == spec.dataset
    place = {"name", "revision", "path"}
    is_read_alike = theirs.dataset.model_dump(exclude=place) == spec.dataset.model_dump(exclude=place)
    return is_read_alike and pin.has_contents_of(their_pin)


def foreign_checkpoint(folder: Path, spec: RunSpec, data_pin: Pin | None = None) -> Checkpoint:
    """`data_pin` is this run's own."""
    formats.RUN_FOLDER.check_folder(folder)
    step, saved = spec.resume_from and spec.resume_from.step, by_step(folder / "checkpoints")
    for path in (path for number, path in reversed(saved.items()) if step in (None, number)):
        if marker := whole_marker(path):
            theirs = marker.spec_like(spec)
            fields = differing_fields(theirs, spec, _MUST_MATCH) if theirs else ["kind"]
            if theirs is None or fields:
                raise RunFailure(
                    "InvalidSpec",
                    f"spec.resumeFrom: {path} was trained with another {', '.join(fields)}. Use the same, or "
                    "use spec.model.fromRun to start from the weights alone.",
                )
            is_same = _is_same_data(theirs, read_pin(folder, DATASET), spec, data_pin)
            start = marker.data_start_step if is_same else marker.step
            return Checkpoint(path, marker.step, marker.total_steps, is_foreign=True, data_start_step=start)
    found = f"It has steps {', '.join(map(str, saved))}" if saved else "Check claimName and folder"
    which = f" of step {step}" if step else ""
    raise RunFailure(
        "CheckpointNotFound", f"spec.resumeFrom: {folder} has no whole checkpoint{which}. {found}."
    )
