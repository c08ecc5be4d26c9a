"""Takes training from one attempt to the next, and to its end."""

from datetime import timedelta

from grpo_api.envelope import Backend
from grpo_api.reports import ProgressReport
from grpo_api.status import MAX_MESSAGE_CHARS, Attempt, Interruption
from grpo_operator import attempts, bad_nodes, lost_nodes, naming, rescoring, stalls
from grpo_operator.attempts import Complete, Running, Starting
from grpo_operator.backends import WORKLOADS
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft, Plan
from grpo_operator.endings import Blame, Cost, Ended
from grpo_operator.resources.workloads import attempt_objects
from grpo_operator.status import with_report
from grpo_operator.views import Pod

_MAX_BACKOFF_SECONDS = 3600
# How long pods get to end by themselves: those of a finished run, and those past their grace period.
_STRAGGLER_WAIT = timedelta(seconds=30)
# For what no watch reports: the user's own claims, and whatever made the API server refuse a child.
_WAITING_SECONDS = 10.0
# After these the ranks are in good order, and get their grace period to save.
_ORDERLY = (
    "Suspended",
    "TooManyUnscored",
    "Preempted",
    "PodDeleted",
    "WorkloadDeleted",
    "Terminated",
    "DeadlineExceeded",
)
_NO_FAULTS = ("Suspended", "SpecChanged", bad_nodes.NO_OTHER_NODE, bad_nodes.CLEARED)
_SUSPENDED = Cause("Suspended", "Set spec.suspend to false to go on from the newest checkpoint.")


def advance(draft: Draft, blocker: Cause | None) -> None:
    attempt = attempts.newest(draft.run, draft.observed)
    draft.set(attempt=attempt)
    bad_nodes.clear_if_asked(draft)
    if attempt and not draft.status.current_interruption:
        _follow(draft, attempt)
    else:
        # Of a workload that was deleted before it was seen, only what it has made tells the number.
        made = (*draft.observed.pods("trainer"), *draft.observed.of("node"))
        used = [attempt.number if attempt else 0, *(child.attempt for child in made)]
        _start_next(draft, max(used) + 1, blocker)
    best, patience = draft.status.best, draft.spec.evaluation.patience
    if best and patience and best.since_record >= patience and draft.status.training_end_time is None:
        message = f"Stopped early: the last {best.since_record} scores on {best.benchmark} set no record."
        end(draft, Cause("StoppedEarly", message), is_trained=True)


def end(draft: Draft, cause: Cause, *, is_trained: bool) -> None:
    draft.plan = Plan(draft.status)  # it starts and deletes nothing before the cause is in the status
    draft.set(active_seconds=draft.status.seconds_active(draft.now), training_end_time=draft.now)
    if draft.status.start_time is None or not draft.spec.has_side_jobs:
        draft.set(is_export_list_final=True)
    draft.condition("Trained", is_trained, cause)
    draft.enter("Finishing" if is_trained else "Failed", cause)


def _suspension(draft: Draft) -> Cause | None:
    return _SUSPENDED if draft.spec.suspend else rescoring.backlog(draft.status, draft.spec)


def _wait(draft: Draft, cause: Cause) -> None:
    if suspension := _suspension(draft):
        draft.enter("Suspended", suspension)
        return
    draft.enter("Restarting" if draft.status.start_time else "Pending", draft.observed.rejection or cause)


def _follow(draft: Draft, attempt: Attempt) -> None:
    run, observed = draft.run, draft.observed
    earlier = [pod for pod in live_pods(draft) if pod.attempt < attempt.number]
    draft.plan.kill += [(pod, 0) for pod in earlier if _is_overdue(draft, pod)]
    if report := attempts.latest_report(attempt, observed):
        draft.plan.status = with_report(draft.status, report, has_side_jobs=run.spec.has_side_jobs)
    verdict = attempts.judge(run, attempt, observed, draft.now)
    verdict = lost_nodes.ending(draft, attempt, report, verdict) or verdict
    if isinstance(verdict, Running | Complete) or draft.status.exported:
        draft.set(start_time=draft.status.start_time or draft.now)
    if isinstance(verdict, Running | Complete):
        attempt = attempt.model_copy(update={"start_time": attempt.start_time or draft.now})
        draft.set(attempt=attempt)
    if isinstance(verdict, Running):
        verdict = _reason_to_end(draft, attempt, report) or verdict
    if isinstance(verdict, Running | Starting) and (suspension := _suspension(draft)):
        verdict = Ended(suspension, Cost.FREE)
    if isinstance(verdict, Starting):
        verdict = bad_nodes.while_starting(draft, attempt, verdict)
    needs, name = ("ConfigMap", *WORKLOADS[attempt.kind].needs), naming.attempt_name(run, attempt.number)
    if isinstance(verdict, Running | Starting) and not all(observed.find(kind, name) for kind in needs):
        # The workload exists and is never edited. What it leans on may have been deleted.
        draft.create_missing(attempt_objects(run, attempt.number, attempt.kind, draft.settings)[:-1])
    match verdict:
        case Running():
            draft.enter("Running", Cause("Training", f"Attempt {attempt.number} is running."))
            draft.wake_after(draft.settings.poll_seconds)
            if report:
                bad_nodes.note_slow_rank(draft, attempt, report)
        case Starting(cause):
            _wait(draft, cause)
        case Complete():
            end(draft, Cause("Complete", "Training is complete."), is_trained=True)
        case Ended():
            _record(draft, attempt, bad_nodes.blame(draft, attempt, verdict))
    if draft.status.training_end_time and attempts.has_told_all_exports(attempt, observed):
        draft.set(is_export_list_final=True)


def _reason_to_end(draft: Draft, attempt: Attempt, report: ProgressReport | None) -> Ended | None:
    deadline = draft.spec.active_deadline_seconds
    if deadline and draft.status.seconds_active(draft.now) >= deadline:
        message = (
            f"The trainers have run for spec.activeDeadlineSeconds ({deadline} s). A new run can go on from "
            "the newest checkpoint with spec.resumeFrom."
        )
        return Ended(Cause("DeadlineExceeded", message), Cost.FATAL)
    stall = stalls.watch(draft, attempt, report)
    if stall and draft.spec.stalls.action == "Restart":
        silent = tuple(report.silent_ranks) if report else (0,)
        blame = Blame.NODE_OR_RUN if silent else None
        return Ended(stall, Cost.RETRY, rank=next(iter(silent), None), blame=blame, suspects=silent)
    return None


def _out_of_restarts(last: Cause, crashes: int, limit: int) -> Cause:
    start = f"{crashes} crashes with no new checkpoint, and spec.restarts.limit is {limit}. The last: "
    room = MAX_MESSAGE_CHARS - len(start)
    return Cause(last.reason, start + last.message[-room:])  # a traceback ends with its cause


def _record(draft: Draft, attempt: Attempt, ended: Ended) -> None:
    """Deletes nothing: the cause must be in the status before the pods go."""
    restarts, cause, counts = draft.spec.restarts, ended.cause, ended.cost is Cost.RETRY
    crashes = draft.status.crashes + counts
    is_fatal = ended.cost is Cost.FATAL or (counts and crashes > restarts.limit)
    backoff = restarts.backoff(crashes if counts else 0, longest_seconds=_MAX_BACKOFF_SECONDS)
    interruption = Interruption(
        attempt=attempt.number,
        reason=cause.reason,
        message=cause.message[:MAX_MESSAGE_CHARS],
        rank=ended.rank,
        time=draft.now,
        retry_time=None if is_fatal else draft.now + backoff,
    )
    draft.set(
        crashes=crashes,
        restarts=draft.status.restarts + (not is_fatal and cause.reason not in _NO_FAULTS),
        active_seconds=draft.status.seconds_active(draft.now),
        last_interruption=interruption,
    )
    draft.drop_condition("SlowRank")
    if is_fatal and counts and restarts.limit:
        cause = _out_of_restarts(cause, crashes, restarts.limit)
    if is_fatal:
        end(draft, cause, is_trained=False)
    else:
        _wait(draft, cause)


def _backend(draft: Draft) -> Backend:
    """A run keeps that of its last attempt, so that it stays in the queue that admitted it."""
    last, served = draft.status.attempt, draft.observed.backends
    kept = last.kind if last and draft.status.start_time and last.kind in served else None
    chosen = draft.spec.workers.backend or kept or draft.settings.backend
    return chosen or next(each for each in WORKLOADS if each in served)


def _start_next(draft: Draft, number: int, blocker: Cause | None) -> None:
    observed, last = draft.observed, draft.status.last_interruption
    # A ConfigMap of this attempt is left over if its workload was refused and the spec then fixed.
    stale = [
        obj
        for obj in observed.of("trainer")
        if obj.attempt != number or not naming.is_current(draft.run, obj.annotations)
    ]
    draft.delete(stale)
    is_saving = _clear_pods(draft, last.reason if last else "")
    backend = _backend(draft)
    if backend not in observed.backends:
        fix = f"Install it, or set spec.workers.backend to {' or '.join(observed.backends)}."
        blocker = Cause("BackendNotServed", f"The cluster has no {backend}. {fix}")
    waiting = Cause(last.reason, last.message) if last else Cause("Starting", "Creating the workload.")
    _wait(draft, blocker or waiting)
    if not draft.spec.suspend:
        draft.wake_after(_WAITING_SECONDS)
    is_due = not (last and last.retry_time) or draft.is_past(last.retry_time)
    is_clear = not any(obj.kind != "Pod" and not obj.is_deleting for obj in stale)
    # The pods avoid the nodes of the stored status, and the next pass must find the same there.
    is_clear &= draft.status.bad_nodes == draft.stored.bad_nodes
    if is_due and is_clear and not (blocker or is_saving or _suspension(draft)):
        draft.create_missing(attempt_objects(draft.run, number, backend, draft.settings))


def live_pods(draft: Draft) -> list[Pod]:
    return [pod for pod in draft.observed.pods("trainer") if not pod.is_over]


def may_be_saving(draft: Draft, reason: str) -> bool:
    """Whether the trainers of an attempt that has ended for that reason can still reach a checkpoint."""
    attempt = draft.status.attempt
    newest = [pod for pod in live_pods(draft) if attempt and pod.attempt == attempt.number]
    # A save needs every rank. Without one, the others would hang in a collective for the whole grace period.
    return reason in _ORDERLY and len(newest) >= ((attempt and attempt.nodes) or draft.spec.workers.nodes)


def _clear_pods(draft: Draft, reason: str) -> bool:
    """Hurries along the pods of an attempt that has ended. True while they may still be saving."""
    pods, is_saving = live_pods(draft), may_be_saving(draft, reason)
    for pod in pods:
        if _is_overdue(draft, pod):
            draft.plan.kill.append((pod, 0))
        elif not is_saving and (pod.grace_seconds is None or pod.grace_seconds > 1):
            draft.plan.kill.append((pod, 1))
    return is_saving


def _is_overdue(draft: Draft, pod: Pod) -> bool:
    """Then its node is lost, and it holds the volume. Should it wake, the folder shuts it out."""
    return pod.deletion_deadline is not None and draft.is_past(pod.deletion_deadline + _STRAGGLER_WAIT)


def wind_down(draft: Draft) -> None:
    """Frees the GPUs once training has ended. Pods that have ended stay, for their logs."""
    workloads = draft.observed.jobs("trainer")
    is_idle, trained = not live_pods(draft), draft.stored.condition("Trained")
    if is_idle and all(workload.outcome for workload in workloads):
        return
    reason = trained.reason if trained else ""
    deadline = (draft.stored.training_end_time or draft.now) + _STRAGGLER_WAIT
    if not (is_idle or reason == "Complete") or draft.is_past(deadline):
        draft.delete(workloads)
        _clear_pods(draft, reason)
