"""Builds the next status from the last, and the Events that tell of the difference."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, TypeVar

from grpo_api.contract import export_path
from grpo_api.findings import OF_SPEED
from grpo_api.gains import gain_text
from grpo_api.nodes import CLEAR_ANNOTATION
from grpo_api.reports import ProgressReport
from grpo_api.status import MAX_MESSAGE_CHARS, Checkpoint, Condition, Display, Progress, Status
from grpo_api.sweep import SweepStatus
from grpo_operator.causes import Cause

_CALM_REASONS = (
    "Complete",
    "SpecChanged",
    "NodesCleared",
    "Starting",
    "Training",
    "WaitingForPods",
    "SandboxStarting",
    "ServersStarting",
    "Serving",
    "Resuming",
    "StoppedEarly",
    "Suspended",
    "Queued",
    "Checking",
    "WaitingForSource",
    "Working",
    "UpToDate",
    "Uploading",
    "Benchmarking",
    "BenchmarkFailed",  # each has an Event of its own
)


S = TypeVar("S", Status, SweepStatus)


def changed(status: S, **fields: Any) -> S:
    return status.model_copy(update=fields)


def with_condition(
    status: S, type_: str, holds: bool | None, cause: Cause, generation: int, now: datetime
) -> S:
    old, value = status.condition(type_), {True: "True", False: "False", None: "Unknown"}[holds]
    same = (value, cause.reason, cause.message, generation)
    if old and (old.status, old.reason, old.message, old.observed_generation) == same:
        return status
    new = Condition.model_validate(
        {
            "type": type_,
            "status": value,
            "reason": cause.reason,
            "message": cause.message[:MAX_MESSAGE_CHARS],
            "observed_generation": generation,
            "last_transition_time": old.last_transition_time if old and old.status == value else now,
        }
    )
    conditions = [new if c is old else c for c in status.conditions] if old else [*status.conditions, new]
    return changed(status, conditions=conditions)


def refused(status: S, message: str, generation: int, now: datetime) -> S:
    """Of a run or a sweep whose spec has a mistake that the schema cannot see."""
    cause, time = Cause("InvalidSpec", message), now.replace(microsecond=0)
    status = with_condition(status, "Running", False, cause, generation, time)
    return changed(status, observed_generation=generation)


def duration(seconds: int) -> str:
    """Two units at most, as `kubectl get` shows an age."""
    for size, unit, small_size, small_unit in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if seconds >= size:
            rest = seconds % size // small_size
            return f"{seconds // size}{unit}" + (f"{rest}{small_unit}" if rest else "")
    return f"{seconds}s"


def _rounded(number: float) -> str:
    return f"{number:.3f}" if abs(number) < 1e9 else f"{number:.3g}"


def with_progress(status: Status, progress: Progress) -> Status:
    display = Display(
        step=None if progress.total_steps is None else f"{progress.step}/{progress.total_steps}",
        reward=None if progress.reward is None else _rounded(progress.reward),
        loss=_rounded(progress.metrics["loss"]) if "loss" in progress.metrics else None,
        eta=duration(progress.eta_seconds) if progress.eta_seconds else None,
        best=status.display.best if status.display else None,
    )
    return changed(status, progress=progress, display=display)


def with_report(status: Status, report: ProgressReport, *, has_side_jobs: bool) -> Status:
    progress, old = report.progress, status.progress
    if progress.total_steps is None:
        # An attempt that is still loading knows nothing of the steps and exports before it.
        known = progress.model_dump(
            include={"activity", "prompts", "dropped_prompts"}, by_alias=False, exclude_none=True
        )
        return with_progress(status, (old or progress).model_copy(update=known))
    if old and not progress.metrics and old.step == progress.step:
        progress = progress.model_copy(update={"reward": old.reward, "metrics": old.metrics})
    status = changed(with_progress(status, progress), exported=report.exported)
    saved_step = max([report.saved_step, *report.exports])
    # The furthest step is compared, so saving again what was found damaged earns no restart back.
    if saved_step > status.saved_step:
        status = changed(status, saved_step=saved_step, crashes=0)
    if report.progress.metrics or report.findings:  # a resumed attempt diagnoses after its first step
        status = changed(status, findings=report.findings)
    if has_side_jobs:  # the ledger keeps the list
        return status
    return changed(
        status, checkpoints=[Checkpoint(step=step, path=export_path(step)) for step in report.exports]
    )


def without_eta(status: Status) -> Status:
    if status.progress is None:
        return status
    dropped = dict.fromkeys(("eta_seconds", "waiting", "waiting_for"))
    return with_progress(status, status.progress.model_copy(update=dropped))


@dataclass(frozen=True)
class Event:
    is_warning: bool
    reason: str
    message: str


def _checkpoint_events(old: Checkpoint | None, new: Checkpoint) -> Iterator[Event]:
    if old is None and new.path:
        yield Event(False, "Saved", f"Saved step {new.step} to {new.path}.")
    if new.commit and not (old and old.commit):
        yield Event(False, "Published", f"Published step {new.step} to {new.repo} at {new.revision}.")
    for result in new.benchmarks:
        before = old.result(result.name) if old else None
        if before is None or (before.score is None and result.score is not None):
            what = f"{result.name} at step {new.step}"
            if result.score is None:
                yield Event(True, "BenchmarkFailed", f"{what}: {result.error}")
            else:
                gain = gain_text(result)
                scored = f"{what}: {result.text}" + (f", gain {gain}" if gain else "")
                yield Event(False, "Scored", "; ".join([scored, *result.comparisons]))


def _node_events(old: Status, new: Status) -> Iterator[Event]:
    before = {node.name: node.state for node in old.bad_nodes or ()}
    for node in new.bad_nodes or ():
        if node.state == before.get(node.name) or node.state == "LastResort":  # its Event is NoOtherNode
            continue
        why = f"attempt {node.attempt} ended with {node.reason} there"
        if node.state == "Suspected":
            yield Event(True, "NodeSuspected", f"Node {node.name} is suspected, and still used: {why}.")
        else:
            undo = f"Once it is fixed, give the annotation {CLEAR_ANNOTATION} a new value."
            yield Event(True, "NodeAvoided", f"Node {node.name} is avoided from now on: {why}. {undo}")
    if before and not new.bad_nodes:
        yield Event(False, "NodesCleared", f"No longer held to be bad: {', '.join(before)}.")


def events(old: Status, new: Status) -> list[Event]:
    found = [
        event for entry in new.checkpoints for event in _checkpoint_events(old.checkpoint(entry.step), entry)
    ]
    if new.attempt and new.attempt.number != (old.attempt and old.attempt.number):
        message = f"Attempt {new.attempt.number} is {new.attempt.kind} {new.attempt.name}."
        found.insert(0, Event(False, "AttemptStarted", message))
    if new.release and not old.release:
        message = f"Published the final model to {new.release.repo} at {new.release.revision}."
        found.append(Event(False, "Published", message))
    told = old.preflight.checks if old.preflight else []
    checks = new.preflight.checks if new.preflight else []
    found += [Event(True, c.reason, c.message) for c in checks if c.level == "Warning" and c not in told]
    known = {"TooEarly", *(finding.reason for finding in old.findings)}
    fresh = [finding for finding in new.findings if finding.reason not in known]
    found += [Event(f.reason not in OF_SPEED, f.reason, f.message) for f in fresh]
    found += _node_events(old, new)
    for type_ in ("Running", "PoolReady", "Stalled", "SlowRank", "Published", "Benchmarked"):
        before, after = old.condition(type_), new.condition(type_)
        if after and (before is None or before.reason != after.reason):
            is_warning = after.reason not in _CALM_REASONS
            if is_warning or type_ == "Running":
                found.append(Event(is_warning, after.reason, after.message))
    return list(dict.fromkeys(found))
