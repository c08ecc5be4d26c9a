"""Tells a router what has become of a pod, and above all whose doing that is."""

import re

from grpo_api.base import Json
from grpo_api.session_pods import MAX_MESSAGE_CHARS, PodState, State
from grpo_operator import naming, pod_state
from grpo_operator.resources.session_pods import CONTAINER

# The kubelet has one reason for every failed pull, so only the registry's words tell a lasting failure.
_NO_SUCH_IMAGE = re.compile(
    r"not found|denied|unauthorized|forbidden|manifest unknown|no match for platform|does not exist", re.I
)
_OWN_DISK_LIMIT = re.compile(r"exceeded its local ephemeral storage limit|exceeds the (total )?limit")
_KILLED, _CANNOT_LOAD = 137, 127


def told(state: State, message: str) -> PodState:
    return PodState(state=state, message=message[:MAX_MESSAGE_CHARS])


def _of_ended(pod: Json) -> PodState:
    name, status = pod["metadata"]["name"], pod["status"]
    if status.get("reason") == "Evicted" and _OWN_DISK_LIMIT.search(status.get("message", "")):
        return told("OutOfDisk", status["message"])
    ending = pod_state.state(pod, CONTAINER, "terminated") or {}
    # The reason alone also shows when the kernel once killed a command, and the session went on.
    is_out_of_memory = (ending.get("reason"), ending.get("exitCode")) == ("OOMKilled", _KILLED)
    if is_out_of_memory and not pod_state.condition(pod, "DisruptionTarget"):
        return told("OutOfMemory", f"Pod {name} ran out of memory.")
    if ending.get("exitCode") == _CANNOT_LOAD:
        fix = "If it sets LD_PRELOAD, make that empty in sandbox.pods.env."
        return told(
            "BadImage", f"the session's server does not load in it. {fix} {ending.get('message', '')}"
        )
    endings = (each["state"].get("terminated", {}) for each in pod_state.container_statuses(pod))
    failed: Json = next((each for each in endings if each.get("exitCode")), {})
    cause = status.get("message") or failed.get("message") or failed.get("reason") or "its connection closed"
    return told("Lost", f"Pod {name} has ended: {cause}")


def state_of(pod: Json) -> PodState:
    if pod_state.is_over(pod):
        return _of_ended(pod)
    if naming.is_deleting(pod):
        return told("Lost", f"Pod {pod['metadata']['name']} is being deleted.")
    waiting = pod_state.state(pod, CONTAINER, "waiting") or {}
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in ("InvalidImageName", "ErrImageNeverPull") or (
        "Image" in reason and _NO_SUCH_IMAGE.search(message)
    ):
        return told("BadImage", f"check its name, and sandbox.pods.imagePullSecrets. {message}")
    if obstacle := pod_state.obstacle(pod):
        return told("Blocked", f"{obstacle.message} {message if 'Image' in reason else ''}".strip())
    return PodState(state="Live")


def of_refusal(message: str) -> PodState:
    """The API server has refused to make the pod."""
    if "violates PodSecurity" in message:
        fix = "Remove sandbox.pods.root and what else is named here, or use a `baseline` namespace."
        return told("Refused", f"{fix} {message}")
    return told("Blocked", message)
