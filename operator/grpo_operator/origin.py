"""Waits for the run that `spec.model.fromRun` names, and notes for good which export it stands for."""

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_api.status import Origin, Status
from grpo_api.training import ModelSource
from grpo_operator.draft import Draft
from grpo_operator.pod_state import Cause


def is_awaited(run: Run) -> bool:
    return run.spec.model.from_run is not None and run.origin is None


def choose(model: ModelSource, source: Json | None) -> Origin | Cause:
    """The export, or why there is none yet."""
    wanted = model.from_run
    assert wanted is not None
    who = f"{wanted.kind} {wanted.name}"
    if source is None:
        return Cause("SourceNotFound", f"spec.model.fromRun: there is no {who}. Create it, or name another.")
    status = Status.model_validate(source.get("status") or {})
    if status.phase == "Failed":
        return Cause(
            "SourceFailed", f"spec.model.fromRun: {who} has failed. Create it again, or name another."
        )
    if status.phase != "Succeeded" or status.storage is None:
        return Cause("WaitingForSource", f"The model comes from {who}, which has not ended yet.")
    if wanted.export == "Final":
        entry = next((entry for entry in reversed(status.checkpoints) if entry.path), None)
    else:
        entry = status.checkpoint(status.best.step) if status.best else None
    if entry is None or entry.path is None:
        fix = (
            "Only a run with benchmark scores has one; use Final."
            if wanted.export == "Best"
            else "Name another."
        )
        return Cause("SourceHasNoExport", f"spec.model.fromRun: {who} has no {wanted.export} export. {fix}")
    place = status.storage
    return Origin(
        run=model.label, step=entry.step, claim_name=place.claim_name, path=f"{place.folder}/{entry.path}"
    )


def resolve(draft: Draft) -> Cause | None:
    """Returns what stands in the way of the pods. They are built from the stored status."""
    if draft.spec.model.from_run is None:
        draft.set(origin=None)
        draft.drop_condition("ModelReady")
        return None
    found = draft.run.origin or choose(draft.spec.model, draft.observed.source)
    if isinstance(found, Cause):
        draft.condition("ModelReady", False, found)
        return found
    draft.set(origin=found)
    draft.condition("ModelReady", True, Cause("Found", f"Step {found.step} of {found.run}."))
    return None if draft.run.origin else Cause("Starting", "The model is ready.")
