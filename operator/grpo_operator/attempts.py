"""Judges an attempt by its workload and pods: starting, running, complete, or ended and why."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from grpo_api.reports import ProgressReport, Result
from grpo_api.run import Run
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Attempt
from grpo_operator import causes, endings, naming
from grpo_operator.causes import Cause
from grpo_operator.endings import Cost, Ended
from grpo_operator.observed import Observed
from grpo_operator.resources import affinity, trainer
from grpo_operator.views import Pod

# torchrun gives the other ranks of a pod 30 s to end.
_CAUSE_WAIT = timedelta(seconds=45)


@dataclass(frozen=True)
class Starting:
    cause: Cause


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Complete:
    pass


Verdict = Starting | Running | Complete | Ended


def newest(run: Run, observed: Observed) -> Attempt | None:
    """A workload counts as soon as it exists, since the operator may die before it writes the status."""
    nodes, avoided = run.spec.workers.nodes, affinity.names_in(run.status, "Avoided") or None
    known = [
        Attempt(number=job.attempt, kind=job.kind, name=job.name, nodes=nodes, avoided_nodes=avoided)
        for job in observed.jobs("trainer")
        if job.attempt
    ]
    recorded = [run.status.attempt] if run.status and run.status.attempt else []
    return max([*recorded, *known], key=lambda attempt: attempt.number, default=None)


def pods_of(attempt: Attempt, observed: Observed) -> list[Pod]:
    pods = [pod for pod in observed.pods("trainer") if pod.attempt == attempt.number]
    return sorted(pods, key=lambda pod: pod.node_rank)


def leader(attempt: Attempt, observed: Observed) -> Pod | None:
    """The pod of rank 0."""
    return next((pod for pod in pods_of(attempt, observed) if pod.node_rank == 0), None)


def newest_leader(pods: Iterable[Pod]) -> Pod | None:
    """Among the training pods of a run, that of rank 0 in the newest attempt, if it has not ended."""
    pod = max((pod for pod in pods if pod.node_rank == 0), key=lambda pod: pod.attempt, default=None)
    return None if pod is None or pod.is_over else pod


def _leaders_result(attempt: Attempt, observed: Observed) -> Result | None:
    pod = leader(attempt, observed)
    return endings.result_of(pod, trainer.CONTAINER) if pod else None


def has_told_all_exports(attempt: Attempt, observed: Observed) -> bool:
    """Whether rank 0 has ended and said what is on the volume. It knows only once it has loaded."""
    result = _leaders_result(attempt, observed)
    return bool(result and result.report and (result.report.progress.total_steps or attempt.number == 1))


def latest_report(attempt: Attempt, observed: Observed) -> ProgressReport | None:
    result = _leaders_result(attempt, observed)
    report = (result and result.report) or observed.report
    # A pod's address can pass to another pod between the look at it and the poll.
    return report if report and report.attempt == attempt.number else None


def _has_trained(attempt: Attempt, observed: Observed) -> bool:
    """Whether the attempt has finished a step. One that has answered before gets the benefit of the doubt."""
    report = observed.report
    if report and report.attempt == attempt.number:
        return bool(report.progress.metrics)
    return attempt.heartbeat_time is not None


def _endings(run: Run, attempt: Attempt, pods: list[Pod], observed: Observed) -> list[Ended]:
    # The trainer reloads a sidecar that restarts. But one that has died before any step may never work.
    may_restart = isinstance(run.spec, GRPORunSpec) and _has_trained(attempt, observed)
    per_pod = run.spec.workers.processes_per_node
    return [
        ended if ended.rank is not None else replace(ended, rank=pod.node_rank * per_pod)
        for pod in pods
        for ended in endings.of_pod(
            pod, trainer.CONTAINER, "spec.workers.resources", sidecar_may_restart=may_restart
        )
    ]


def judge(run: Run, attempt: Attempt, observed: Observed, now: datetime) -> Verdict:
    workload, pods = observed.workload(attempt), pods_of(attempt, observed)
    what, nodes = f"{attempt.kind} {attempt.name}", run.spec.workers.nodes
    is_up = sum(pod.container(trainer.CONTAINER).has_started for pod in pods) >= nodes
    is_outdated = workload and not naming.is_current(run, workload.annotations)
    changed = Ended(Cause("SpecChanged", "The spec changed before the pods had started."), Cost.FREE)
    # Until the status has a start time, any field may have changed.
    if is_outdated and not (run.status and run.status.start_time):
        return changed

    result = _leaders_result(attempt, observed)
    if result and result.failure is None:
        return Complete()
    if workload is None or workload.is_deleting:
        return Ended(Cause("WorkloadDeleted", f"{what} was deleted."), Cost.FREE)
    if workload.is_suspended:
        # One that was never up stays: a new one would escape Kueue's backoff, and its limit on requeuing.
        if attempt.start_time or workload.outcome:
            return Ended(Cause("Preempted", f"The queue has suspended {what}."), Cost.FREE)
        return changed if is_outdated else Starting(causes.queued(workload))
    gone = Ended(Cause("PodDeleted", f"A pod of {what} is gone."), Cost.FREE)
    if found := _endings(run, attempt, pods, observed):
        first = endings.first_cause(found)
        if not first.is_effect:
            return first
        if len(pods) < nodes or not is_up:
            return gone
        # The pod where it began can take a moment longer to end than those that it brought down.
        is_settled = all(pod.is_over for pod in pods) or now - first.time > _CAUSE_WAIT
        return first if is_settled else Running()
    outcome = workload.outcome
    # Also while the others start: they would wait for it for an hour.
    if len(pods) < nodes and (observed.has_failed_pods(workload) or (outcome and outcome.type != "Failed")):
        return gone
    if outcome:
        message = f"{what} ended with no result from the trainer: {outcome.message}"
        return Ended(Cause("WorkloadFailed", message), Cost.RETRY)
    if is_up:
        return Running()
    if attempt.start_time:  # a pod that its controller has replaced cannot rejoin the others
        return gone
    if is_outdated:
        return changed
    if len(pods) < nodes:
        return Starting(causes.podless(workload))
    obstacle = causes.first_obstacle(pods)
    return Starting(obstacle or Cause("Starting", "The pods are pulling images and mounting volumes."))
