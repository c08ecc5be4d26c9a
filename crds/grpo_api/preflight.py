"""The checks before the first attempt: their settings, and what each one says."""

from typing import ClassVar, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from grpo_api.base import Document
from grpo_api.modes import Mode
from grpo_api.pods import PodOptions, Size

CheckName = Literal[
    "model",
    "data",
    "answers",
    "rewards",
    "reader",
    "template",
    "episodes",
    "tools",
    "tasks",
    "hub",
    "parallelism",
    "steps",
    "memory",
    "disk",
    "resume",
    "benchmarks",
    "secrets",
]
MAX_CHECKS = 32
MAX_CHECK_CHARS = 600
_OF_THE_JOB = " ".join(
    ["timeoutSeconds", *(to_camel(name) for name in PodOptions.model_fields if name != "env")]
)


class Preflight(PodOptions):
    """The checks before the first attempt. Unset pod settings are those of `workers`, except resources and
    annotations."""

    enabled: bool = Field(
        True,
        description="Whether the checks run before the first attempt. `grpo preflight` runs them anyway.",
    )
    warn_only: list[CheckName] | None = Field(
        None, max_length=16, description="Checks whose errors are taken as warnings, and stop nothing."
    )
    gpu_memory: Size | None = Field(
        None,
        description="Memory of one GPU. Without it the estimate is held against 80Gi, and can only warn.",
    )
    timeout_seconds: int = Field(7200, ge=1, le=7 * 86400, description="Longest time for one try.")

    # `grpo preflight` reads the others, whether a Job runs or not.
    modes: ClassVar = (Mode(_OF_THE_JOB, "preflight.enabled", "self.enabled", lambda it: it.enabled),)


class Check(Document):
    """What one check has found."""

    name: str = Field(max_length=32, description="The check.")
    level: Literal["Passed", "Warning", "Error"] = Field(description="An error stops the run.")
    reason: str = Field(max_length=64, pattern=r"^[A-Z][A-Za-z0-9]*$", description="What, for programs.")
    message: str = Field(max_length=MAX_CHECK_CHARS, description="The evidence, and what to change.")
