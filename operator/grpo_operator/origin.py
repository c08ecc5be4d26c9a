"""Waits for the run that `spec.model.fromRun` names, and notes for good which export it stands for."""

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Best, Origin, Status
from grpo_api.training import ModelSource
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft


def is_awaited(run: Run) -> bool:
    return run.spec.model.from_run is not None and run.origin is None


def _has_failed_at_step_0(status: Status, best: Best) -> bool:
    result = status.result(0, best.benchmark)
    return result is not None and result.score is None


def _starting_model(model: ModelSource, source: Json, status: Status) -> Origin:
    """Step 0 has no export, so this is what the source itself loaded."""
    if status.origin:
        return status.origin.model_copy(update={"run": model.label, "step": 0})
    own = source["spec"]["model"]
    commit = status.progress.base_commit if status.progress else None
    return Origin(run=model.label, step=0, model=own["name"], revision=commit or own.get("revision"))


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
    if status.phase != "Succeeded" or status.pending_jobs or status.storage is None:
        return Cause("WaitingForSource", f"The model comes from {who}, which has not ended yet.")
    if wanted.export == "Final":
        entry = next((entry for entry in reversed(status.checkpoints) if entry.path), None)
    elif (best := status.winner) and _has_failed_at_step_0(status, best):
        return Cause(
            "SourceNotScored",
            f"spec.model.fromRun: step 0 of {who} has no score, so its best export may be worse than its "
            "start. Fix its benchmark and have it run again, or use Final.",
        )
    elif best and best.step == 0:
        return _starting_model(model, source, status)
    else:
        entry = status.checkpoint(best.step) if best else None
    if entry is None or entry.path is None:
        fix = (
            "Only a run with benchmark scores has one; use Final."
            if wanted.export == "Best"
            else "Name another."
        )
        return Cause("SourceHasNoExport", f"spec.model.fromRun: {who} has no {wanted.export} export. {fix}")
    place = status.storage
    if place.url:
        return Origin(run=model.label, step=entry.step, url=f"{place.url}/{entry.path}")
    return Origin(
        run=model.label, step=entry.step, claim_name=place.claim_name, path=f"{place.folder}/{entry.path}"
    )


def out_of_reach(spec: RunSpec, found: Origin) -> Cause | None:
    """Why this run's pods cannot read the export, if they cannot."""
    if found.url is None:
        return None
    where = f"spec.model.fromRun: the export is in object storage, at {found.url}."
    if spec.storage.url is None:
        return Cause("SourceOutOfReach", f"{where} Set spec.storage.url, whose credentials read it.")
    if isinstance(spec, GRPORunSpec) and spec.has_sidecar and spec.rollout.sidecar.image:
        fix = "A sidecar with its own image cannot wait for it. Remove rollout.sidecar.image."
        return Cause("SourceOutOfReach", f"{where} {fix}")
    return None


def resolve(draft: Draft) -> Cause | None:
    """Returns what stands in the way of the pods. They are built from the stored status."""
    if draft.spec.model.from_run is None:
        draft.set(origin=None)
        draft.drop_condition("ModelReady")
        return None
    found = draft.run.origin or choose(draft.spec.model, draft.observed.source)
    if isinstance(found, Origin):
        found = out_of_reach(draft.spec, found) or found
    if isinstance(found, Cause):
        draft.condition("ModelReady", False, found)
        return found
    draft.set(origin=found)
    why = "" if found.step else " No checkpoint of that run has beaten the model that it started from."
    draft.condition("ModelReady", True, Cause("Found", f"Step {found.step} of {found.run}.{why}"))
    return None if draft.run.origin else Cause("Starting", "The model is ready.")
