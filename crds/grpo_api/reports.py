"""What a training pod tells the operator: progress while it runs, and a result when it ends."""

from datetime import UTC, datetime
from typing import Self

from pydantic import Field
from pydantic_core import from_json

from grpo_api import formats
from grpo_api.base import Document, Json
from grpo_api.benchmarks import Score
from grpo_api.findings import Finding
from grpo_api.goodput import Timesheet
from grpo_api.nodes import MAX_SUSPECTS
from grpo_api.preflight import Check
from grpo_api.series import MAX_SERIES, Series
from grpo_api.status import (
    MAX_EXPORTS,
    MAX_MESSAGE_CHARS,
    Activity,
    Awaited,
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
MAX_RESULT_BYTES = 4096
_POD_RESULT_BYTES = 12288
_BRIEF_CHARS = 120


def result_limit(containers: int) -> int:
    """Where the kubelet cuts a termination message, in a pod with that many containers of any kind."""
    return min(MAX_RESULT_BYTES, _POD_RESULT_BYTES // containers)


class Pulse(Document):
    """What each other rank tells rank 0 every second. Ages need no common clock."""

    attempt: int
    rank: Count
    activity: Activity
    idle_seconds: float = Field(ge=0, le=1e9)
    waiting: Message | None = None
    waiting_for: Awaited | None = None


class SlowRank(Document):
    """A rank that has been the slowest in nearly every recent step."""

    rank: Count
    ratio: float = Field(ge=1, le=1e6, description="Its time for the same work, over that of the others.")


class ProgressReport(Document):
    """Served by rank 0, and kept in the run's folder."""

    format_version: int = formats.PROGRESS.version
    attempt: int
    idle_seconds: float = Field(0, ge=0, le=1e9, description="Time since any rank did work.")
    silent_ranks: list[Count] = Field([], max_length=16, description="Ranks whose pulse has stopped.")
    saved_step: Count = Field(0, description="The step of the newest checkpoint in the run's folder.")
    exports: list[Count] = Field(
        [], max_length=MAX_EXPORTS, description="Steps whose export is on the volume."
    )
    exported: list[Series] = Field([], max_length=MAX_SERIES, description="Every step that was exported.")
    findings: list[Finding] = Field([], max_length=16)
    slow_rank: SlowRank | None = None
    timesheet: Timesheet | None = Field(None, description="Once the attempt has taken over the run's folder.")
    # Last, so that a termination message that is cut short loses metrics before anything else.
    progress: Progress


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
    rank: Count
    # So that it exists in every time zone.
    time: datetime = Field(gt=datetime(1900, 1, 1, tzinfo=UTC), lt=datetime(9000, 1, 1, tzinfo=UTC))
    suspects: list[Count] | None = Field(
        None, max_length=MAX_SUSPECTS, description="A rank of each node that is at fault, if any is."
    )


class Result(Document):
    """A termination message. With no failure, it says that the pod's work is complete."""

    format_version: int = formats.POD_RESULT.version
    failure: Failure | None = None
    report: ProgressReport | None = None
    score: Score | None = None
    publication: Publication | None = None
    inventory: Inventory | None = None
    model_bytes: Count | None = None
    """Of a preflight Job: the size of the weights that a sidecar or a pool gets."""
    checks: list[Check] | None = None
    """Of a preflight Job, gravest first."""

    @classmethod
    def refusing(cls, error: formats.NewerFormat) -> Self:
        message, now = str(error)[-MAX_MESSAGE_CHARS:], datetime.now(UTC)
        return cls(
            failure=Failure(reason=error.reason, message=message, is_retryable=False, rank=0, time=now)
        )

    def encode(self, limit: int = MAX_RESULT_BYTES) -> bytes:
        """JSON that fits a termination message of `limit` bytes."""
        result = self
        while len(data := result.model_dump_json(exclude_none=True).encode()) > limit:
            if (shorter := result._shorter()) is None:
                break
            result = shorter
        return data

    def _shorter(self) -> Self | None:
        """Metrics go first, then advice, then the failure's start. The gravest check always stays."""
        report, failure = self.report, self.failure
        if report and (brief := _with_less_detail(report)):
            return self.model_copy(update={"report": brief})
        if self.checks and len(self.checks) > 1:
            return self.model_copy(update={"checks": self.checks[:-1]})
        if failure and len(failure.message) > _BRIEF_CHARS:
            message = failure.message[-max(len(failure.message) - 100, _BRIEF_CHARS) :]
            return self.model_copy(update={"failure": failure.model_copy(update={"message": message})})
        if report and report.findings:
            fewer = report.model_copy(update={"findings": report.findings[:-1]})
            return self.model_copy(update={"report": fewer})
        if report and report.timesheet:
            return self.model_copy(update={"report": report.model_copy(update={"timesheet": None})})
        return self.model_copy(update={"report": None}) if report else None


def _with_less_detail(report: ProgressReport) -> ProgressReport | None:
    progress = report.progress
    if progress.waiting:
        brief = progress.model_copy(update={"waiting": None, "waiting_for": None})
        return report.model_copy(update={"progress": brief})
    if progress.metrics:
        metrics = dict(list(progress.metrics.items())[:-1])
        return report.model_copy(update={"progress": progress.model_copy(update={"metrics": metrics})})
    if any(len(found.message) > _BRIEF_CHARS for found in report.findings):
        findings = [f.model_copy(update={"message": f.message[:_BRIEF_CHARS]}) for f in report.findings]
        return report.model_copy(update={"findings": findings})
    return None


def salvaged(message: str) -> Json | None:
    """What can be relied on of a result that the kubelet has cut, as it does in a pod of many containers."""
    try:  # up to a comma, so that no number has lost digits
        found = from_json(message.rpartition(",")[0], allow_partial=True)
    except ValueError:
        return None
    if not (isinstance(found, dict) and "formatVersion" in found):
        return None
    match found:
        case {"report": {"progress": {"totalSteps": _}}}:
            return found
        case {"failure": _, "report": _}:
            return found | {"report": None}
        case {"checks": [*whole, _]} if whole:
            return found | {"checks": whole}
    return None
