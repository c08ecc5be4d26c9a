"""Names that the operator and the processes in its pods agree on."""

from enum import StrEnum


class Env(StrEnum):
    """The environment of a pod's containers."""

    RUN_FILE = "GRPO_RUN_FILE"  # the run as JSON, as pod_spec.py writes it
    ORDER_FILE = "GRPO_ORDER_FILE"  # a publish Job's PublishOrder as JSON
    RUN_DIR = "GRPO_RUN_DIR"
    ATTEMPT = "GRPO_ATTEMPT"
    RESULT_FILE = "GRPO_RESULT_FILE"
    RESULT_BYTES = "GRPO_RESULT_BYTES"  # as much of that file as the kubelet keeps
    POD_IP = "GRPO_POD_IP"
    PROGRESS_PORT = "GRPO_PROGRESS_PORT"
    LEADER_PORT = "GRPO_LEADER_PORT"  # rank 0's progress port
    NODE_CHECK_SECONDS = "GRPO_NODE_CHECK_SECONDS"  # users set it: the time for each part of the check, or 0
    RESUME_DIR = "GRPO_RESUME_DIR"  # the folder of the run that spec.resumeFrom names
    MODEL_DIR = "GRPO_MODEL_DIR"  # the export that spec.model.fromRun stands for
    STORAGE_URL = "GRPO_STORAGE_URL"  # the run's folder in object storage; RUN_DIR is then the pod's own
    STORAGE_SECRET = "GRPO_STORAGE_SECRET_NAME"
    STORAGE_ACCOUNT = "GRPO_STORAGE_ACCOUNT_NAME"
    RESUME_URL = "GRPO_RESUME_URL"  # what RESUME_DIR is fetched from
    MODEL_URL = "GRPO_MODEL_URL"  # what MODEL_DIR is fetched from
    SIDECAR_PORT = "GRPO_SIDECAR_PORT"
    WEIGHTS_DIR = "GRPO_WEIGHTS_DIR"
    POOL_PORT = "GRPO_POOL_PORT"  # where rank 0 serves a pool's weights, and hears of its servers
    POOL_URL = "GRPO_POOL_URL"  # that port, as a server of the pool reaches it
    POOL_TOKEN = "GRPO_POOL_TOKEN"
    SERVER_PORT = "GRPO_SERVER_PORT"  # where a server of the pool takes requests
    REWARD_PATH = "GRPO_REWARD_PATH"  # folders with users' reward modules, joined by ":"
    READER_KEY = "READER_API_KEY"
    SANDBOX_URL = "GRPO_SANDBOX_URL"
    SANDBOX_PORT = "GRPO_SANDBOX_PORT"
    SANDBOX_TOKEN = "GRPO_SANDBOX_TOKEN"
    ORDERS_TOKEN = "GRPO_ORDERS_TOKEN"  # with which the operator asks a router which session pods it wants


PATCH_SHARE = 0.5
"""The patches that rank 0 keeps for a pool take at most this share of the weights' size."""
ADAPTERS_FILE = "adapters.tensors"
"""Of a LoRA run's factors, on the volume that carries weights to vLLM."""
TIMESHEET_FILE = "timesheet.json"
"""In the run's folder."""
FETCHED_FILE = ".fetched"
"""In a pod's own folder, once the trainer has brought from object storage what a sidecar reads."""


def step_folder(step: int) -> str:
    return f"step-{step:09d}"


def export_path(step: int) -> str:
    """The export of a step, below the run's folder."""
    return f"exports/{step_folder(step)}"


def step_revision(revision: str, step: int) -> str:
    """The branch of a step on the Hub."""
    return f"{revision}-{step_folder(step)}"


def stacks_path(attempt: int) -> str:
    return f"{log_path(attempt)}/stacks"


def server_log_path(attempt: int, server: int) -> str:
    """The logs of one server of a pool that `grpo run` has started."""
    return f"{log_path(attempt)}/server-{server}"


def log_path(attempt: int, pod: int | str | None = None) -> str:
    """The logs of an attempt, or of one of its pods, below the run's folder."""
    return f"logs/attempt-{attempt}" + ("" if pod is None else f"/pod-{pod}")
