"""Judges an attempt by its workload and pods: starting, running, complete, or ended and why."""

from dataclasses import dataclass
from datetime import UTC, datetime
from enum import Enum, auto

from pydantic import ValidationError

from grpo_api.base import Json
from grpo_api.reports import ProgressReport, Result
from grpo_api.run import GRPORun
from grpo_api.status import Attempt
from grpo_operator import naming, pod_state
from grpo_operator.observed import Observed
from grpo_operator.pod_state import Cause
from grpo_operator.resources import trainer, vllm
from grpo_operator.resources.workloads import WORKLOADS

_LOG_TAIL_CHARS = 1500
_NEVER = datetime.max.replace(tzinfo=UTC)


class Cost(Enum):
    FATAL = auto()  # another attempt would end the same way
    RETRY = auto()
    FREE = auto()  # not the run's fault


@dataclass(frozen=True)
class Starting:
    cause: Cause


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Complete:
    pass


@dataclass(frozen=True)
class Ended:
    cause: Cause
    cost: Cost
    time: datetime = _NEVER


Verdict = Starting | Running | Complete | Ended


def newest(run: GRPORun, observed: Observed) -> Attempt | None:
    """A workload counts as soon as it exists, since the operator may die before it writes the status."""
    known = [
        Attempt(number=naming.attempt_of(obj), kind=obj["kind"], name=obj["metadata"]["name"])
        for obj in observed.of("trainer")
        if obj["kind"] in WORKLOADS and naming.attempt_of(obj)
    ]
    recorded = [run.status.attempt] if run.status and run.status.attempt else []
    return max([*recorded, *known], key=lambda attempt: attempt.number, default=None)


def pods_of(attempt: Attempt, observed: Observed) -> list[Json]:
    pods = [pod for pod in observed.pods("trainer") if naming.attempt_of(pod) == attempt.number]
    return sorted(pods, key=WORKLOADS[attempt.kind].node_rank)


def leader(attempt: Attempt, observed: Observed) -> Json | None:
    """The pod of rank 0."""
    return next(
        (pod for pod in pods_of(attempt, observed) if WORKLOADS[attempt.kind].node_rank(pod) == 0), None
    )


def _result(pod: Json) -> Result | None:
    ended = pod_state.state(pod, trainer.CONTAINER, "terminated") or {}
    try:
        return Result.model_validate_json(ended.get("message", ""))
    except ValidationError:
        return None


def latest_report(attempt: Attempt, observed: Observed) -> ProgressReport | None:
    pod = leader(attempt, observed)
    result = _result(pod) if pod else None
    report = (result and result.report) or observed.report
    # A pod's address can pass to another pod between the look at it and the poll.
    return report if report and report.attempt == attempt.number else None


def _killed(pod: Json, container: str, ended: Json, reason: str, memory_field: str) -> Ended:
    who = f"Container {container} of pod {pod['metadata']['name']}"
    time = datetime.fromisoformat(ended["finishedAt"]) if ended.get("finishedAt") else _NEVER
    if ended.get("reason") == "OOMKilled":
        return Ended(
            Cause("OutOfMemory", f"{who} ran out of memory. Raise {memory_field}."), Cost.FATAL, time
        )
    log = ended.get("message", "").strip()[-_LOG_TAIL_CHARS:]
    return Ended(
        Cause(reason, f"{who} exited with status {ended.get('exitCode')}.\n{log}".strip()), Cost.RETRY, time
    )


def _endings(pod: Json) -> list[Ended]:
    name, status, found = pod["metadata"]["name"], pod.get("status", {}), []
    if disruption := pod_state.condition(pod, "DisruptionTarget"):
        message = f"Pod {name} was taken away: {disruption.get('message', disruption.get('reason'))}"
        return [Ended(Cause("Preempted", message), Cost.FREE, datetime.min.replace(tzinfo=UTC))]
    if requested := pod_state.deletion_request_time(pod):
        found.append(Ended(Cause("PodDeleted", f"Pod {name} was deleted."), Cost.FREE, requested))

    ended, result = pod_state.state(pod, trainer.CONTAINER, "terminated"), _result(pod)
    sidecar = pod_state.container_status(pod, vllm.CONTAINER)
    # The kubelet also stops the sidecar, as it should, once the trainer has ended or the pod is deleted.
    stopped = None if ended or requested else sidecar.get("state", {}).get("terminated")
    if died := sidecar.get("lastState", {}).get("terminated") or stopped:
        found.append(_killed(pod, vllm.CONTAINER, died, "SidecarFailed", "spec.rollout.sidecar.resources"))

    if result and (failure := result.failure):
        cause = Cause(
            failure.reason,
            f"Rank {failure.rank}: {failure.message}" if failure.is_retryable else failure.message,
        )
        time = failure.time.astimezone(UTC)
        found.append(Ended(cause, Cost.RETRY if failure.is_retryable else Cost.FATAL, time))
    elif status.get("phase") == "Failed" and status.get("reason"):  # evicted, or refused by its node
        found.append(
            Ended(Cause("PodFailed", f"Pod {name}: {status['reason']}: {status.get('message')}"), Cost.RETRY)
        )
    elif ended and ended.get("exitCode") != 0 and not requested:
        found.append(_killed(pod, trainer.CONTAINER, ended, "Crashed", "spec.workers.resources"))
    elif status.get("phase") == "Failed" and not ended and not requested:
        found.append(Ended(Cause("PodFailed", f"Pod {name} failed before its trainer started."), Cost.RETRY))
    return found


def _first_cause(endings: list[Ended]) -> Ended:
    """One fault brings the other pods down, so the earliest is the cause. A fatal one is never an effect."""

    def order(ended: Ended) -> tuple[bool, datetime, bool, datetime]:
        # Kubernetes keeps whole seconds. Within one, a crash comes before the deletions that it set off.
        return (
            ended.cost is not Cost.FATAL,
            ended.time.replace(microsecond=0),
            ended.cost is Cost.FREE,
            ended.time,
        )

    return min(endings, key=order)


def _has_started(pod: Json) -> bool:
    return any(
        pod_state.state(pod, trainer.CONTAINER, state) is not None for state in ("running", "terminated")
    )


def judge(run: GRPORun, attempt: Attempt, observed: Observed) -> Verdict:
    workload, pods = observed.find(attempt.kind, attempt.name), pods_of(attempt, observed)
    what, nodes = f"{attempt.kind} {attempt.name}", run.spec.workers.nodes
    is_up = sum(map(_has_started, pods)) >= nodes
    is_outdated = workload and naming.annotation_of(workload, naming.GENERATION_ANNOTATION) != str(
        run.metadata.generation
    )
    changed = Ended(Cause("SpecChanged", "The spec changed before the pods had started."), Cost.FREE)
    # Until the status has a start time, any field may have changed.
    if is_outdated and not (run.status and run.status.start_time):
        return changed

    first = leader(attempt, observed)
    result = _result(first) if first else None
    if result and result.failure is None:
        return Complete()
    if workload is None or naming.is_deleting(workload):
        return Ended(Cause("WorkloadDeleted", f"{what} was deleted."), Cost.FREE)
    if endings := [ending for pod in pods for ending in _endings(pod)]:
        return _first_cause(endings)
    if finished := finishing_condition(workload):
        if len(pods) < nodes and (finished["type"] != "Failed" or workload["status"].get("failed")):
            return Ended(Cause("PodDeleted", f"A pod of {what} is gone."), Cost.FREE)
        message = f"{what} ended with no result from the trainer: {finished.get('message')}"
        return Ended(Cause("WorkloadFailed", message), Cost.RETRY)
    if is_up:
        return Running()
    if is_outdated:
        return changed
    if len(pods) < nodes:
        message = f"{what} has not made all its pods. If that lasts, `kubectl describe` on it says why."
        return Starting(Cause("WaitingForPods", message))
    obstacles = filter(None, map(pod_state.obstacle, pods))
    return Starting(next(obstacles, Cause("Starting", "The pods are pulling images and mounting volumes.")))


def finishing_condition(workload: Json) -> Json | None:
    found = (pod_state.condition(workload, type_) for type_ in ("Failed", "Complete", "Succeeded"))
    return next(filter(None, found), None)
