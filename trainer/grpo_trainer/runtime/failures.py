"""Tells the operator why training ended, and whether another attempt could do better."""

import errno
import fcntl
import os
import re
import traceback
from datetime import UTC, datetime
from pathlib import Path

from grpo_api.contract import Env
from grpo_api.errors import InputError, Outage
from grpo_api.formats import NewerFormat
from grpo_api.nodes import CHECK_FAILED, MAX_SUSPECTS
from grpo_api.object_storage import UNAVAILABLE
from grpo_api.redaction import redacted
from grpo_api.reports import MAX_RESULT_BYTES, Failure, Result
from grpo_api.status import MAX_MESSAGE_CHARS
from grpo_trainer.core.errors import (
    EpisodesFailed,
    NodeCheckFailed,
    PeerLost,
    RewardError,
    RunFailure,
    SidecarError,
    Terminated,
)
from grpo_trainer.hub.refusals import refusal_in
from grpo_trainer.storage.objects.errors import StorageUnavailable

_OUT_OF_MEMORY = (
    "Out of memory. Lower training.perDeviceBatchSize (and raise gradientAccumulationSteps). For a language "
    "model, also lower update.maxTokens or rollout.maxCompletionTokens, or set training.sharding to FSDP2."
)

# How gloo and NCCL say that the fault was elsewhere.
_PEER_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe|ncclRemoteError|remote process exited")
# How CUDA says that the hardware is at fault. An illegal address or a failed launch can be a bug.
_DEVICE_FAULT = re.compile(
    "uncorrectable (ECC|NVLink) error|hardware stack error|GPU is lost|fallen off the bus|"
    "Invalid access of peer GPU memory over nvlink or a hardware error"
)
_DEVICE_FAILED = "DeviceFailed"


def is_out_of_memory(error: BaseException) -> bool:
    # By name, so that a failure to import torch can be reported too.
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _cause(error: BaseException) -> tuple[str, str, bool]:
    if isinstance(error, RunFailure | NewerFormat):
        return error.reason, str(error), False
    if isinstance(error, RewardError):
        return "RewardFailed", str(error), False
    if isinstance(error, InputError):
        return "InvalidData", str(error), False
    if refusal := refusal_in(error):
        return "HubDenied", refusal, False
    if isinstance(error, Terminated):
        return "Terminated", str(error), True
    if isinstance(error, NodeCheckFailed):
        return CHECK_FAILED, str(error), True
    if isinstance(error, RuntimeError) and _DEVICE_FAULT.search(str(error)):
        return _DEVICE_FAILED, f"Its GPU has failed. {error}", True
    if isinstance(error, PeerLost) or (isinstance(error, RuntimeError) and _PEER_LOST.search(str(error))):
        return "PeerLost", f"Another rank has gone. {error}", True
    if isinstance(error, EpisodesFailed):
        return "EpisodesFailed", str(error), True
    if isinstance(error, StorageUnavailable):
        return UNAVAILABLE, str(error), True
    if isinstance(error, Outage):
        return "Outage", str(error), True
    if isinstance(error, SidecarError):
        return "SidecarFailed", str(error), True
    if is_out_of_memory(error):
        return "OutOfMemory", f"{_OUT_OF_MEMORY} {error}", False
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left on device" in str(
        error
    ):
        fix = "Enlarge the claim, or lower checkpoints.keep."
        if Env.STORAGE_URL in os.environ:
            fix = "It is the node's own disk: request more ephemeral-storage in the pod's resources."
        return "DiskFull", f"A volume is full. {fix} {error}", True
    return "Crashed", redacted("".join(traceback.format_exception(error)))[-MAX_MESSAGE_CHARS:], True


def describe(error: BaseException, rank: int) -> Failure:
    reason, message, is_retryable = _cause(error)
    text = redacted(message).encode(errors="replace").decode()[:MAX_MESSAGE_CHARS]
    suspects = [rank] if reason == _DEVICE_FAILED else []
    if isinstance(error, NodeCheckFailed):
        suspects = list(error.suspects[:MAX_SUSPECTS])
    return Failure(
        reason=reason,
        message=text,
        is_retryable=is_retryable,
        rank=rank,
        time=datetime.now(UTC),
        suspects=suspects or None,
    )


def write_result(path: Path, result: Result) -> None:
    """The pod's ranks share one file. The first to fail has the cause; the others only saw it go."""
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        if file.seek(0, 2) == 0:
            file.write(result.encode(int(os.environ.get(Env.RESULT_BYTES, MAX_RESULT_BYTES))))
