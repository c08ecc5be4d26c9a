"""Why something has happened, and the usual reasons for which pods do not start."""

from collections.abc import Iterable
from dataclasses import dataclass

from grpo_operator.backends.scheduling import QUEUE_LABEL
from grpo_operator.views import Job, Pod

_NORMAL_WAITS = ("", "ContainerCreating", "PodInitializing")


@dataclass(frozen=True)
class Cause:
    reason: str
    message: str


def queued(job: Job) -> Cause:
    """Why a suspended workload waits. Kueue's webhook can also suspend one, and give it a default queue."""
    what = f"{job.kind} {job.name}"
    if queue := job.labels.get(QUEUE_LABEL):
        return Cause("Queued", f"{what} waits for admission to {queue}.")
    return Cause("Queued", f"{what} is suspended, and is in no queue. Set spec.scheduling.queueName.")


def podless(job: Job) -> Cause:
    """Its controller tells of a pod that was refused only in an Event, which the operator cannot read."""
    return Cause(
        "WaitingForPods",
        f"{job.kind} {job.name} has not made all its pods. If that lasts, a ResourceQuota, a LimitRange or "
        "Pod Security may be refusing them: `kubectl events --types Warning` says why.",
    )


def obstacle(pod: Pod) -> Cause | None:
    """What keeps a pod from starting, other than the time that it takes."""
    if unplaced := pod.condition("PodScheduled", "False"):
        if unplaced.reason == "SchedulingGated":
            return Cause("Queued", f"Pod {pod.name} waits at a scheduling gate, such as Kueue's.")
        return Cause("Unschedulable", f"Pod {pod.name} has no node: {unplaced.message or unplaced.reason}")
    for container in pod.containers:
        if (waiting := container.waiting) is None or waiting.reason in _NORMAL_WAITS:
            continue
        if "Image" in waiting.reason:
            # The kubelet alternates between two reasons, and each change would be a write and an Event.
            return Cause(
                "ImagePullFailed",
                f"Pod {pod.name} cannot pull {container.image}. Check the name and imagePullSecrets.",
            )
        last = container.ended_before and container.ended_before.message
        detail = last or waiting.message or waiting.reason
        return Cause("ContainerCannotStart", f"Container {container.name} of pod {pod.name}: {detail}")
    return None


def first_obstacle(pods: Iterable[Pod]) -> Cause | None:
    return next(filter(None, map(obstacle, pods)), None)
