"""Reads what the kubelet says of a pod."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from grpo_api.base import Json

_NORMAL_WAITS = ("ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str


def container_statuses(pod: Json) -> list[Json]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]


def container_status(pod: Json, name: str) -> Json:
    return next((status for status in container_statuses(pod) if status["name"] == name), {})


def state(pod: Json, container: str, name: str) -> Json | None:
    """The details of "waiting", "running" or "terminated", if the container is in that state."""
    found: Json | None = container_status(pod, container).get("state", {}).get(name)
    return found


def last_ending(pod: Json, container: str) -> Json | None:
    """How a container last ended, whether or not the kubelet has started it again."""
    earlier: Json | None = container_status(pod, container).get("lastState", {}).get("terminated")
    return state(pod, container, "terminated") or earlier


def condition(obj: Json, type_: str, status: str = "True") -> Json | None:
    conditions = obj.get("status", {}).get("conditions") or ()
    return next((c for c in conditions if c["type"] == type_ and c["status"] == status), None)


def finishing_condition(workload: Json) -> Json | None:
    return next(
        filter(None, (condition(workload, type_) for type_ in ("Failed", "Complete", "Succeeded"))), None
    )


def has_started(pod: Json, container: str) -> bool:
    return any(state(pod, container, name) is not None for name in ("running", "terminated"))


def is_placed(pod: Json) -> bool:
    """Whether it has a node."""
    return bool(condition(pod, "PodScheduled") or container_statuses(pod))


def is_over(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def deletion_request_time(pod: Json) -> datetime | None:
    metadata = pod["metadata"]
    if not metadata.get("deletionTimestamp"):
        return None
    grace = timedelta(seconds=metadata.get("deletionGracePeriodSeconds") or 0)
    return datetime.fromisoformat(metadata["deletionTimestamp"]) - grace


def podless(workload: Json) -> Cause:
    """Its controller tells of a pod that was refused only in an Event, which the operator cannot read."""
    kind, name = workload["kind"], workload["metadata"]["name"]
    return Cause(
        "WaitingForPods",
        f"{kind} {name} has not made all its pods. If that lasts, a ResourceQuota, a LimitRange or Pod "
        f"Security may be refusing them: `kubectl describe {kind.lower()} {name}` says why.",
    )


def obstacle(pod: Json) -> Cause | None:
    """What keeps a pod from starting, other than the time that it takes."""
    name = pod["metadata"]["name"]
    if unplaced := condition(pod, "PodScheduled", "False"):
        if unplaced.get("reason") == "SchedulingGated":
            return Cause("Queued", f"Pod {name} waits at a scheduling gate, such as Kueue's.")
        return Cause(
            "Unschedulable", f"Pod {name} has no node: {unplaced.get('message', unplaced.get('reason'))}"
        )
    for status in container_statuses(pod):
        waiting = status.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in (None, *_NORMAL_WAITS):
            if "Image" in waiting["reason"]:
                # The kubelet alternates between two reasons, and each change would be a write and an Event.
                return Cause(
                    "ImagePullFailed",
                    f"Pod {name} cannot pull {status.get('image')}. Check the name and imagePullSecrets.",
                )
            last = status.get("lastState", {}).get("terminated", {}).get("message")
            detail = last or waiting.get("message") or waiting["reason"]
            return Cause("ContainerCannotStart", f"Container {status['name']} of pod {name}: {detail}")
    return None
