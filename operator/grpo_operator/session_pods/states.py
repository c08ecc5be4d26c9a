"""Tells a router what has become of a pod, and above all whose doing that is."""

import re

from grpo_api.session_pods import MAX_MESSAGE_CHARS, PodState, State
from grpo_operator import causes
from grpo_operator.resources.session_pods import CONTAINER
from grpo_operator.views import Pod

# The kubelet has one reason for every failed pull, so only the registry's words tell a lasting failure.
_NO_SUCH_IMAGE = re.compile(
    r"not found|denied|unauthorized|forbidden|manifest unknown|no match for platform|does not exist", re.I
)
_OWN_DISK_LIMIT = re.compile(r"exceeded its local ephemeral storage limit|exceeds the (total )?limit")
_KILLED, _CANNOT_LOAD = 137, 127


def told(state: State, message: str) -> PodState:
    return PodState(state=state, message=message[:MAX_MESSAGE_CHARS])


def _of_ended(pod: Pod) -> PodState:
    if pod.reason == "Evicted" and _OWN_DISK_LIMIT.search(pod.message):
        return told("OutOfDisk", pod.message)
    ended = pod.container(CONTAINER).ended
    # The reason alone also shows when the kernel once killed a command, and the session went on.
    if (
        ended
        and (ended.reason, ended.code) == ("OOMKilled", _KILLED)
        and not pod.condition("DisruptionTarget")
    ):
        return told("OutOfMemory", f"Pod {pod.name} ran out of memory.")
    if ended and ended.code == _CANNOT_LOAD:
        fix = "If it sets LD_PRELOAD, make that empty in sandbox.pods.env."
        return told("BadImage", f"the session's server does not load in it. {fix} {ended.message}")
    failed = next((each.ended for each in pod.containers if each.ended and each.ended.code), None)
    cause = pod.message or (failed and (failed.message or failed.reason)) or "its connection closed"
    return told("Lost", f"Pod {pod.name} has ended: {cause}")


def state_of(pod: Pod) -> PodState:
    if pod.is_over:
        return _of_ended(pod)
    if pod.is_deleting:
        return told("Lost", f"Pod {pod.name} is being deleted.")
    waiting = pod.container(CONTAINER).waiting
    reason, message = (waiting.reason, waiting.message) if waiting else ("", "")
    if reason in ("InvalidImageName", "ErrImageNeverPull") or (
        "Image" in reason and _NO_SUCH_IMAGE.search(message)
    ):
        return told("BadImage", f"check its name, and sandbox.pods.imagePullSecrets. {message}")
    if obstacle := causes.obstacle(pod):
        return told("Blocked", f"{obstacle.message} {message if 'Image' in reason else ''}".strip())
    return PodState(state="Live")


def of_refusal(message: str) -> PodState:
    """The API server has refused to make the pod."""
    if "violates PodSecurity" in message:
        fix = "Remove sandbox.pods.root and what else is named here, or use a `baseline` namespace."
        return told("Refused", f"{fix} {message}")
    return told("Blocked", message)
