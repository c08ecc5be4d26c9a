"""Holds the first attempt back until the checks have passed, and so the first after a resize."""

from datetime import timedelta

from grpo_api import resizing
from grpo_api.object_storage import UNAVAILABLE
from grpo_api.preflight import MAX_CHECK_CHARS, MAX_CHECKS, Check
from grpo_api.reports import Result
from grpo_api.run_spec import RunSpec
from grpo_api.status import Inspection
from grpo_operator import causes, endings, naming, readiness, tasks, training
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft
from grpo_operator.endings import Cost, Ended
from grpo_operator.resources import jobs, storage
from grpo_operator.resources.preflight import Part, job_objects
from grpo_operator.views import Job

_MAX_BACKOFF_SECONDS = 600
_STORAGE_PAUSE = timedelta(seconds=30)
_UNCHECKED = {"suspend", "active_deadline_seconds", "ttl_seconds_after_finished"}
_CHECKING = Cause("Checking", "Preflight is checking the run, before any GPU is asked for.")
_MEMORY_FIELDS: dict[Part, str] = {
    "hub": "spec.hub.publisher.resources",
    "check": "spec.preflight.resources",
    "layout": "spec.preflight.resources",
}
AFTER_A_RESIZE = " The run keeps its checkpoints. Suspend it to change its layout again."
_UNCHECKABLE = " To go on without this check, set spec.preflight.enabled to false."


def _next_part(spec: RunSpec, state: Inspection) -> Part | None:
    # Two Jobs, since the one with the write token must run none of the user's code.
    parts: list[Part] = ["layout"] if state.is_of_resize else ["hub", "check"] if spec.hub.repo else ["check"]
    return next((part for part in parts if part not in state.finished), None)


def _job_name(draft: Draft, part: Part, state: Inspection) -> str:
    return naming.child_name(draft.run, f"{part}-{state.spec_digest[:4]}-{state.tries % 100}")


def _inspection(draft: Draft) -> Inspection:
    """The stored one, or a new one if what it has checked has changed."""
    stored, known = draft.stored, draft.stored.preflight
    layout = naming.digest(resizing.shape_of(draft.spec), 16)
    # Once training has started, only another layout is checked.
    is_resized = known and (known.is_of_resize or known.layout_digest not in (None, layout))
    if stored.start_time and known and not (is_resized and draft.spec.preflight.enabled):
        return known.model_copy(update={"layout_digest": layout, "is_of_resize": None})
    fresh = Inspection(spec_digest=naming.spec_digest(draft.run, _UNCHECKED), layout_digest=layout)
    if known and (known.spec_digest, known.layout_digest or layout) == (fresh.spec_digest, layout):
        return known
    if stored.start_time and known:
        return fresh.model_copy(update={"is_of_resize": True, "model_bytes": known.model_bytes})
    return fresh


def advance(draft: Draft, blocker: Cause | None) -> Cause | None:
    """Returns what stands in the way of an attempt: `blocker`, or the checks.

    An error ends a run that has not started. One that has, and has been resized, waits for a better layout.
    """
    spec, stored, own = draft.spec, draft.stored, draft.observed.of("preflight")
    if stored.training_end_time:
        return blocker
    is_kept = spec.preflight.enabled or (stored.start_time and stored.preflight)
    state = _inspection(draft) if is_kept else None
    draft.set(preflight=state)
    if state is None or (stored.start_time and not state.is_of_resize):
        draft.delete(own)
        if state is None or ((checked := stored.condition("Checked")) and checked.status != "True"):
            draft.drop_condition("Checked")
        return blocker
    # A Job goes only once the stored status has moved on from it, so its outcome is never lost.
    part = _next_part(spec, state)
    name = _job_name(draft, part, state) if part and not spec.suspend else None
    draft.delete(obj for obj in own if obj.name != name)
    if part is None:
        return _refusal(state) or blocker
    draft.condition("Checked", None, _checking(state))
    if name and (job := draft.observed.job(name)):
        return _follow(draft, state, part, job) or blocker
    if name and not blocker and (state.retry_time is None or draft.is_past(state.retry_time)):
        _start(draft, part, name)
    return blocker or _checking(state)


def _checking(state: Inspection) -> Cause:
    return (
        Cause(UNAVAILABLE, f"Preflight waits for the store. {state.waiting}") if state.waiting else _CHECKING
    )


def _start(draft: Draft, part: Part, name: str) -> None:
    run, observed = draft.run, draft.observed
    if (claim := storage.claim_name(run)) is None or observed.claim(claim):
        unplaced = readiness.unplaced_claims(run, observed)
        draft.create_missing(job_objects(run, part, name, draft.settings, unplaced))


def _follow(draft: Draft, state: Inspection, part: Part, job: Job) -> Cause | None:
    pod = draft.observed.pod_of(job)
    outcome = endings.of_job(job, pod, jobs.CONTAINER, _MEMORY_FIELDS[part])
    # The Job's controller deletes the pod a moment before it says that the time is up.
    limit = timedelta(seconds=draft.spec.preflight.timeout_seconds - 1)
    if isinstance(outcome, Ended) and job.start_time and draft.now >= job.start_time + limit:
        outcome = Ended(Cause("TimedOut", "It took longer than spec.preflight.timeoutSeconds."), Cost.RETRY)
    if outcome is None:
        if job.is_suspended:
            return causes.queued(job)
        if draft.lacks_its_pod(job):
            return causes.podless(job)
        return (pod and causes.obstacle(pod)) or _checking(state)
    state = state.model_copy(update={"waiting": None})
    if isinstance(outcome, Result) and outcome.checks is not None:
        found = [*state.checks, *(check for check in outcome.checks if check.level != "Passed")]
        gravest = sorted(found, key=lambda check: check.level != "Error")[:MAX_CHECKS]
        size = outcome.model_bytes or state.model_bytes
        known = {"finished": [*state.finished, part], "checks": gravest, "model_bytes": size}
        _conclude(draft, state.model_copy(update=known))
    elif isinstance(outcome, Result):
        silent = Cause("Crashed", f"Job {job.name} ended with no result.")
        _note_failure(draft, state, Ended(silent, Cost.RETRY))
    elif outcome.cause.reason == UNAVAILABLE:  # it costs no retry
        waiting = {"waiting": tasks.brief(outcome.cause.message), "retry_time": draft.now + _STORAGE_PAUSE}
        draft.set(preflight=state.model_copy(update={"tries": state.tries + 1, **waiting}))
    else:
        _note_failure(draft, state, outcome)
    return _checking(draft.status.preflight or state)


def _refusal(state: Inspection) -> Cause | None:
    if not (errors := [check for check in state.checks if check.level == "Error"]):
        return None
    more = f" status.preflight.checks has {len(errors) - 1} more." if len(errors) > 1 else ""
    return Cause(errors[0].reason, errors[0].message + more + AFTER_A_RESIZE * bool(state.is_of_resize))


def _conclude(draft: Draft, state: Inspection) -> None:
    draft.set(preflight=state)
    if refusal := _refusal(state):
        _fail(draft, refusal)
    elif _next_part(draft.spec, state) is None:
        draft.set(preflight=state.model_copy(update={"is_of_resize": None}))
        warned = Cause("PassedWithWarnings", f"Warnings in status.preflight.checks: {len(state.checks)}.")
        draft.condition(
            "Checked", True, warned if state.checks else Cause("Passed", "Every check has passed.")
        )


def _note_failure(draft: Draft, state: Inspection, ended: Ended) -> None:
    restarts, counts = draft.spec.restarts, ended.cost is Cost.RETRY
    failures = state.failures + counts
    if ended.cost is Cost.FATAL or failures > restarts.limit:
        if state.is_of_resize:
            message = ended.cause.message[-(MAX_CHECK_CHARS - len(_UNCHECKABLE)) :] + _UNCHECKABLE
            error = Check(name="parallelism", level="Error", reason=ended.cause.reason, message=message)
            _conclude(draft, state.model_copy(update={"finished": ["layout"], "checks": [error]}))
        else:
            _fail(draft, ended.cause)
        return
    backoff = restarts.backoff(failures, longest_seconds=_MAX_BACKOFF_SECONDS) if counts else timedelta()
    retried = {"tries": state.tries + 1, "failures": failures, "retry_time": draft.now + backoff}
    draft.set(preflight=state.model_copy(update=retried))


def _fail(draft: Draft, cause: Cause) -> None:
    draft.condition("Checked", False, cause)
    if draft.stored.start_time is None:
        training.end(draft, Cause(cause.reason, f"Preflight: {cause.message}"), is_trained=False)
