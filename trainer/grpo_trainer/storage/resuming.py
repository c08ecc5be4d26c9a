"""Finds the checkpoint of another run that `spec.resumeFrom` names. That run's folder is only read."""

from pathlib import Path

from grpo_api import formats
from grpo_api.pins import DataPins, Pin, read_dataset_pins
from grpo_api.resizing import problems_of_resize
from grpo_api.run import differing_fields
from grpo_api.run_spec import RunSpec
from grpo_api.sources import sources_of
from grpo_api.spec import GRPORunSpec
from grpo_api.training import RowSource
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.disk import by_step
from grpo_trainer.storage.run_folder import Checkpoint, read_marker, whole_marker

# The optimiser's state and the count of steps hold only under these.
_MUST_MATCH = (
    "model",
    "algorithm.iterations",
    "episodes.updates",
    "training.sharding",
    "training.offload",
    "training.lora",
    "training.weightDecay",
)


def _has_same_rows(theirs: RowSource, their_pin: Pin | None, ours: RowSource, pin: Pin | None) -> bool:
    """Pins tell that of a file that has moved, or was changed in place."""
    if not (their_pin and pin):
        return theirs == ours
    place = {"name", "revision", "path"}
    return theirs.model_dump(exclude=place) == ours.model_dump(exclude=place) and pin.has_contents_of(
        their_pin
    )


def _mixture(spec: RunSpec) -> list[object]:
    """What the stored places of a mixture's sources depend on, apart from their rows."""
    if not isinstance(spec, GRPORunSpec):
        return []
    task_sets = [
        (own.taskset.id, own.taskset.split, own.options)
        for source in sources_of(spec)
        if (own := source.spec.workflow) and own.taskset
    ]
    return [*((each.name, each.weight, each.environment) for each in spec.mixture or ()), *task_sets]


def _is_same_data(theirs: RunSpec, their_pins: DataPins, spec: RunSpec, pins: DataPins) -> bool:
    if _mixture(theirs) != _mixture(spec) or theirs.datasets.keys() != spec.datasets.keys():
        return False
    return all(
        _has_same_rows(theirs.datasets[name], their_pins.get(name), dataset, pins.get(name))
        for name, dataset in spec.datasets.items()
    )


def spec_of(checkpoint: Checkpoint, like: RunSpec) -> RunSpec:
    """The spec that saved a checkpoint from which this run resumes."""
    spec = read_marker(checkpoint.path).spec_like(like)
    assert spec
    return spec


def foreign_checkpoint(folder: Path, spec: RunSpec, data_pins: DataPins | None = None) -> Checkpoint:
    """`data_pins` are this run's own."""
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
            if problems := problems_of_resize(theirs, spec):
                details = " ".join(f"{problem.field}: {problem.message}." for problem in problems)
                raise RunFailure("InvalidSpec", f"spec.resumeFrom: {path} has another layout. {details}")
            is_same = _is_same_data(theirs, read_dataset_pins(folder, theirs.datasets), spec, data_pins or {})
            start = marker.data_start_step if is_same else marker.step
            return Checkpoint(path, marker.step, marker.total_steps, is_foreign=True, data_start_step=start)
    found = f"It has steps {', '.join(map(str, saved))}" if saved else "Check claimName and folder"
    which = f" of step {step}" if step else ""
    raise RunFailure(
        "CheckpointNotFound", f"spec.resumeFrom: {folder} has no whole checkpoint{which}. {found}."
    )
