"""Why a pod ended before its work did, and what that costs."""

import json
import re
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from enum import Enum, auto

from pydantic import ValidationError

from grpo_api import formats, volumes
from grpo_api.nodes import CHECK_FAILED
from grpo_api.redaction import redacted
from grpo_api.reports import Result, salvaged
from grpo_operator.causes import Cause
from grpo_operator.resources import storage, vllm
from grpo_operator.views import Container, Exit, Job, Pod

_LOG_TAIL_CHARS = 1500
_NO_GPU_MEMORY = re.compile("CUDA out of memory|No available memory for the cache|available KV cache memory")
_REFUSED_BY_VOLUME = re.compile(
    rf"\[Errno (13|30)\] [\w -]+: '({'|'.join(storage.MOUNT_PATHS)})\b[^']{{0,500}}'"
)
# As torchrun tells of them. SIGKILL may be for lack of memory, and NCCL aborts the ranks that only wait.
_FATAL_SIGNAL = re.compile(r"Root Cause.*\(SIG(SEGV|BUS|ILL)\)", re.DOTALL)
_SIDECARS = "the resources of spec.rollout.sidecar or spec.reader.sidecar"
# The kubelet backs off only from a container that dies again within ten minutes of its start.
_RESTARTS_BORNE = 3
_NEVER = datetime.max.replace(tzinfo=UTC)


class Cost(Enum):
    FATAL = auto()  # another attempt would end the same way
    RETRY = auto()
    FREE = auto()  # not the run's fault


class Blame(Enum):
    NODE = auto()
    NODE_OR_RUN = auto()  # the run's own code can cause the same


@dataclass(frozen=True)
class Ended:
    cause: Cause
    cost: Cost
    time: datetime = _NEVER
    rank: int | None = None
    blame: Blame | None = None
    suspects: tuple[int, ...] = ()
    """The ranks whose nodes are blamed, where that is not just `rank`."""

    @property
    def is_effect(self) -> bool:
        """Of a fault in another pod."""
        return self.cause.reason in ("PeerLost", "Terminated")


def _parsed(message: str, where: str) -> Result:
    try:
        return Result.model_validate_json(message)
    except ValidationError:
        formats.POD_RESULT.check(rest := json.dumps(salvaged(message)), where)
        return Result.model_validate_json(rest)


def result_of(pod: Pod, container: str) -> Result | None:
    if (ended := pod.container(container).ended) is None:
        return None
    where = f"Pod {pod.name}"
    try:
        formats.POD_RESULT.check(ended.message, where)
        result = _parsed(ended.message, where)
        formats.PROGRESS.check(result.report and result.report.to_json(), where)
        return result
    except formats.NewerFormat as error:
        return Result.refusing(error)
    except ValidationError:
        return None


def _log_tail(text: str) -> str:
    """A long one loses its first word, which may be the end of a secret that was cut in two."""
    tail = redacted(text).strip()[-_LOG_TAIL_CHARS:]
    return tail.split(maxsplit=1)[-1] if tail and len(text) > _LOG_TAIL_CHARS else tail


def _killed(pod: Pod, container: str, ended: Exit, reason: str, memory_field: str) -> Ended:
    who = f"Container {container} of pod {pod.name}"
    time = ended.time or _NEVER
    if ended.reason == "OOMKilled":
        return Ended(
            Cause("OutOfMemory", f"{who} ran out of memory. Raise {memory_field}."), Cost.FATAL, time
        )
    log = _log_tail(ended.message)
    if container == vllm.CONTAINER and _NO_GPU_MEMORY.search(log):
        fix = (
            "Give it more rollout.gpus or rollout.pool.gpus with tensorParallel, or lower "
            "rollout.maxCompletionTokens; for a reader, see gpus and maxModelTokens in reader.sidecar."
        )
        return Ended(Cause("OutOfMemory", f"vLLM does not fit its GPUs. {fix}\n{log}"), Cost.FATAL, time)
    return Ended(Cause(reason, f"{who} exited with status {ended.code}.\n{log}".strip()), Cost.RETRY, time)


def _blame_for(ended: Exit) -> Blame | None:
    # The first is how a kubelet finds a container after its node has restarted.
    if ended.reason == "Unknown" or (ended.reason == "StartError" and "nvml error" in ended.message):
        return Blame.NODE
    return Blame.NODE_OR_RUN if ended.reason != "OOMKilled" and _FATAL_SIGNAL.search(ended.message) else None


def _naming_the_volume(ended: Ended) -> Ended:
    """torchrun and the sidecar open their logs on the volume first of all, and leave only a traceback."""
    is_unexplained = ended.cause.reason in ("Crashed", "SidecarFailed")
    if not (is_unexplained and (refusal := _REFUSED_BY_VOLUME.search(ended.cause.message))):
        return ended
    message = f"The pod cannot write its volume: {refusal[0]}. {volumes.HOW_TO_MAKE_WRITABLE}"
    return replace(ended, cause=Cause(volumes.NOT_WRITABLE, message))


def of_server(pod: Pod, ended: Exit) -> Cause:
    """Why a server of a pool has died. That ends nothing else, so it has no cost."""
    return _killed(pod, vllm.CONTAINER, ended, "ServerFailed", "spec.rollout.pool.resources").cause


def _keeps_dying(sidecar: Container) -> bool:
    is_held_back = sidecar.waiting is not None and sidecar.waiting.reason == "CrashLoopBackOff"
    return is_held_back and sidecar.restarts >= _RESTARTS_BORNE


def of_pod(
    pod: Pod, container: str, memory_field: str, *, is_ranked: bool = True, sidecar_may_restart: bool = False
) -> list[Ended]:
    """With `sidecar_may_restart`, a sidecar counts only if it keeps dying."""
    name, found = pod.name, []
    if disruption := pod.condition("DisruptionTarget"):
        message = f"Pod {name} was taken away: {disruption.message or disruption.reason}"
        return [Ended(Cause("Preempted", message), Cost.FREE, datetime.min.replace(tzinfo=UTC))]
    if requested := pod.deletion_request_time:
        found.append(Ended(Cause("PodDeleted", f"Pod {name} was deleted."), Cost.FREE, requested))

    ended, result = pod.container(container).ended, result_of(pod, container)
    sidecar = pod.container(vllm.CONTAINER)
    # The kubelet also stops the sidecar, as it should, once the trainer has ended or the pod is deleted.
    stopped = None if ended or requested else sidecar.ended
    died = sidecar.ended_before or stopped
    if died and (not sidecar_may_restart or _keeps_dying(sidecar)):
        found.append(_killed(pod, vllm.CONTAINER, died, "SidecarFailed", _SIDECARS))

    if result and (failure := result.failure):
        cause = Cause(
            failure.reason,
            f"Rank {failure.rank}: {failure.message}"
            if failure.is_retryable and is_ranked and failure.reason != CHECK_FAILED
            else failure.message,
        )
        time = failure.time.astimezone(UTC)
        cost = Cost.FREE if failure.reason == "Terminated" else Cost.RETRY
        own = Ended(cause, cost if failure.is_retryable else Cost.FATAL, time, failure.rank)
        found.append(
            replace(own, blame=Blame.NODE, suspects=tuple(failure.suspects)) if failure.suspects else own
        )
    elif pod.phase == "Failed" and pod.reason:  # evicted, or refused by its node
        blame = Blame.NODE if pod.reason == "UnexpectedAdmissionError" else None  # it has no sound devices
        found.append(
            Ended(Cause("PodFailed", f"Pod {name}: {pod.reason}: {pod.message}"), Cost.RETRY, blame=blame)
        )
    elif ended and ended.code != 0 and not requested:
        found.append(
            replace(_killed(pod, container, ended, "Crashed", memory_field), blame=_blame_for(ended))
        )
    elif pod.phase == "Failed" and not ended and not requested:
        found.append(Ended(Cause("PodFailed", f"Pod {name} failed before its work started."), Cost.RETRY))
    return list(map(_naming_the_volume, found))


def first_cause(endings: list[Ended]) -> Ended:
    """One fault brings the other pods down, so the earliest is the cause. A fatal one is never an effect."""

    def order(ended: Ended) -> tuple[bool, bool, datetime, bool, datetime]:
        # Kubernetes keeps whole seconds. Within one, a crash comes before the deletions that it set off.
        return (
            ended.cost is not Cost.FATAL,
            ended.is_effect,
            ended.time.replace(microsecond=0),
            ended.cost is Cost.FREE,
            ended.time,
        )

    return min(endings, key=order)


def of_job(job: Job, pod: Pod | None, container: str, memory_field: str) -> Result | Ended | None:
    """The outcome of a Job with one pod, once it has one."""
    result = result_of(pod, container) if pod else None
    if result and result.failure is None:
        return result
    name, ending = (
        job.name,
        job.condition("FailureTarget") or job.condition("Failed") or job.condition("Complete"),
    )
    # Its controller then deletes the pod, which must not pass for an eviction.
    if ending and ending.reason == "DeadlineExceeded":
        return Ended(Cause("TimedOut", f"Job {name} took too long."), Cost.RETRY)
    if job.is_suspended and not ending:  # its queue will start it again
        return None
    if pod and (found := of_pod(pod, container, memory_field, is_ranked=False)):
        return first_cause(found)
    if pod and pod.is_over:
        return Result()
    if pod is None and job.outcome:
        return Ended(Cause("PodDeleted", f"Job {name} has lost its pod."), Cost.FREE)
    return None
