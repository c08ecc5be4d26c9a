"""What a training pod tells the operator: progress while it runs, and a result when it ends."""

from datetime import UTC, datetime
from typing import Self

from pydantic import Field

from grpo_api import formats
from grpo_api.base import Document
from grpo_api.benchmarks import Score
from grpo_api.findings import Finding
from grpo_api.preflight import Check
from grpo_api.series import MAX_SERIES, Series
from grpo_api.status import (
    MAX_EXPORTS,
    MAX_MESSAGE_CHARS,
    Activity,
    BenchmarkResult,
    Best,
    Count,
    Message,
    Name,
    Progress,
    Reason,
)

PROGRESS_PATH = "/progress"
PULSE_PATH = "/pulse"
MAX_PROGRESS_BYTES = 256 * 1024
MAX_RESULT_BYTES = 4096  # the kubelet cuts a termination message here


class Pulse(Document):
    """What each other rank tells rank 0 every second. Ages need no common clock."""

    attempt: int
    rank: Count
    activity: Activity
    idle_seconds: float = Field(ge=0, le=1e9)
    waiting: Message | None = None


class ProgressReport(Document):
    """Served by rank 0, and kept in the run's folder."""

    format_version: int = formats.PROGRESS.version
    attempt: int
    idle_seconds: float = Field(0, ge=0, le=1e9, description="Time since any rank did work.")
    silent_ranks: list[Count] = Field([], max_length=16, description="Ranks whose pulse has stopped.")
    findings: list[Finding] = Field([], max_length=16)
    progress: Progress
    saved_step: Count = Field(0, description="The step of the newest checkpoint in the run's folder.")
    exports: list[Count] = Field(
        [], max_length=MAX_EXPORTS, description="Steps whose export is on the volume."
    )
    exported: list[Series] = Field([], max_length=MAX_SERIES, description="Every step that was exported.")


class PublishOrder(Document):
    """What a publish Job is to do."""

    step: Count
    repo: Name
    revision: Name
    scores: list[BenchmarkResult] | None = None
    """For the model card, once all of the step's benchmarks have ended."""
    is_final: bool = False
    """Then the model goes to the run's own revision, and the best checkpoint is tagged or untagged."""
    best: Best | None = None
    best_commit: Name | None = None


class Publication(Document):
    repo: Name
    revision: Name
    commit: Name
    has_scores: bool
    best_tag: Name | None = None


class Inventory(Document):
    """What a tidy Job found on the volume."""

    exported: list[Series] = Field(max_length=MAX_SERIES)
    removed_through: Count
    spared: list[Count] = Field(max_length=MAX_EXPORTS)


class Failure(Document):
    reason: Reason
    message: Message
    is_retryable: bool
    rank: int
    time: datetime


class Result(Document):
    """A termination message. With no failure, it says that the pod's work is complete."""

    format_version: int = formats.POD_RESULT.version
    failure: Failure | None = None
    report: ProgressReport | None = None
    score: Score | None = None
    publication: Publication | None = None
    inventory: Inventory | None = None
    checks: list[Check] | None = None
    """Of a preflight Job, gravest first."""

    @classmethod
    def refusing(cls, error: formats.NewerFormat) -> Self:
        message, now = str(error)[-MAX_MESSAGE_CHARS:], datetime.now(UTC)
        return cls(
            failure=Failure(reason=error.reason, message=message, is_retryable=False, rank=0, time=now)
        )

    def encode(self) -> bytes:
        """JSON that fits a termination message: metrics go first, then advice, then the failure's start."""
        result = self
        while len(data := result.model_dump_json(exclude_none=True).encode()) > MAX_RESULT_BYTES:
            if result.report and result.report.progress.metrics:
                metrics = dict(list(result.report.progress.metrics.items())[:-1])
                progress = result.report.progress.model_copy(update={"metrics": metrics})
                result = result.model_copy(
                    update={"report": result.report.model_copy(update={"progress": progress})}
                )
            elif result.report and any(len(found.message) > 120 for found in result.report.findings):
                findings = [f.model_copy(update={"message": f.message[:120]}) for f in result.report.findings]
                result = result.model_copy(
                    update={"report": result.report.model_copy(update={"findings": findings})}
                )
            elif result.checks:
                result = result.model_copy(update={"checks": result.checks[:-1]})
            elif result.failure and len(result.failure.message) > 200:
                failure = result.failure.model_copy(update={"message": result.failure.message[100:]})
                result = result.model_copy(update={"failure": failure})
            else:
                result = result.model_copy(update={"report": None})
        return data
