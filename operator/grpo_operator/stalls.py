"""Tells a stalled attempt from a slow one."""

from datetime import timedelta

from grpo_api.contract import stacks_path
from grpo_api.formats import NewerFormat
from grpo_api.reports import ProgressReport
from grpo_api.status import Attempt
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft

# A write of a run costs the API server tens of milliseconds, since it checks every rule of the spec again.
_FINEST_SECONDS, _COARSEST_SECONDS, _HEARTBEATS_A_SECOND = 30, 240, 5


def _resolution(draft: Draft) -> timedelta:
    """How far the heartbeat in the status may lag. It goes along with any write of the progress."""
    if draft.status.progress != draft.stored.progress:
        return timedelta()
    seconds = draft.observed.polled_runs / _HEARTBEATS_A_SECOND
    return timedelta(seconds=min(max(seconds, _FINEST_SECONDS), _COARSEST_SECONDS))


def watch(draft: Draft, attempt: Attempt, report: ProgressReport | None) -> Cause | None:
    """Keeps the heartbeat and the Stalled condition of a running attempt. Returns any stall."""
    now, progress = draft.now, draft.status.progress
    if refusal := draft.observed.newer_report:  # it answers, and a restart would change nothing
        draft.set(attempt=attempt.model_copy(update={"silence_start_time": None}))
        draft.condition("Stalled", None, Cause(NewerFormat.reason, refusal))
        return None
    if report:
        idle = report.idle_seconds
        beat, known = now - timedelta(seconds=round(idle)), attempt.heartbeat_time
        fields = {
            "heartbeat_time": known if known and beat - known < _resolution(draft) else beat,
            "silence_start_time": None,
        }
    else:
        # From the first poll that failed, and not from the last that worked: the operator may have been away.
        since = attempt.silence_start_time or now
        idle, fields = (now - since).total_seconds(), {"silence_start_time": since}
    draft.set(attempt=attempt.model_copy(update=fields))

    activity = progress.activity if progress and (report or attempt.heartbeat_time) else "loading"
    limit = draft.spec.stalls.limit_seconds(activity)
    if report and report.progress.waiting:
        reason = f"WaitingFor{report.progress.waiting_for or 'Grader'}"
        draft.condition("Stalled", False, Cause(reason, report.progress.waiting))
    elif idle <= limit:
        # After a stall, the condition stands until the next attempt is past loading.
        old = draft.status.condition("Stalled")
        if report and (activity != "loading" or not (old and old.status == "True")):
            draft.condition("Stalled", False, Cause("Working", "The heartbeat moves."))
    elif report is None and attempt.heartbeat_time is None:
        # Most likely a NetworkPolicy, and then a restart would only throw good work away.
        message = "Rank 0 has never answered the operator on its progress port. Check the NetworkPolicies."
        draft.condition("Stalled", None, Cause("ProgressUnreachable", message))
    else:
        cause = Cause("Stalled", _evidence(attempt, report, activity, limit))
        draft.condition("Stalled", True, cause)
        return cause
    return None


def _evidence(attempt: Attempt, report: ProgressReport | None, activity: str, limit: int) -> str:
    what = "No rank has done any work" if report else "Rank 0 has not answered"
    silent = report and ", ".join(map(str, report.silent_ranks))
    field = "loadingSeconds" if activity == "loading" else "afterSeconds"
    return (
        f"{what} for over {limit} s (spec.stalls.{field}); rank 0 was {activity}."
        + (f" Silent ranks: {silent}." if silent else "")
        + f" Each rank's stacks are in {stacks_path(attempt.number)} in the run's folder."
    )
