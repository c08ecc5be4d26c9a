"""The status of a run."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from grpo_api.base import Document
from grpo_api.baselines import Baseline
from grpo_api.benchmarks import MAX_BENCHMARKS, Caveats
from grpo_api.envelope import Backend
from grpo_api.findings import Finding
from grpo_api.gains import VERDICT_DESCRIPTION, Verdict, gain_text
from grpo_api.goodput import Goodput, estimated
from grpo_api.nodes import MAX_BAD_NODES, BadNode, NodeName
from grpo_api.preflight import MAX_CHECKS, Check
from grpo_api.redaction import Redacted
from grpo_api.series import MAX_SERIES, Series

MAX_MESSAGE_CHARS = 2048
MAX_METRICS = 64
MAX_EXPORTS = 64
MAX_RETRIES = 64
MAX_BRIEF_CHARS = 512

Phase = Literal["Pending", "Running", "Restarting", "Suspended", "Finishing", "Succeeded", "Failed"]
Activity = Literal["loading", "generating", "grading", "updating", "syncing", "saving", "done"]
Awaited = Literal["Grader", "Samplers", "Storage"]
Reason = Annotated[str, Field(max_length=64, pattern=r"^[A-Z][A-Za-z0-9]*$")]
Message = Annotated[str, Field(max_length=MAX_MESSAGE_CHARS), Redacted]
Brief = Annotated[str, Field(max_length=MAX_BRIEF_CHARS), Redacted]
Name = Annotated[str, Field(max_length=256)]
Count = Annotated[int, Field(ge=0, le=2**53)]
Share = Annotated[float, Field(ge=0, le=1)]


class Condition(Document):
    """One fact about the run, in the form that `kubectl wait` reads."""

    type: Reason = Field(
        description="StorageReady, SandboxReady, ModelReady, Checked, PoolReady, Running, Stalled, SlowRank, "
        "Trained, Published, Benchmarked, Succeeded or Failed."
    )
    status: Literal["True", "False", "Unknown"] = Field(description="Whether it holds.")
    reason: Reason = Field(description="Why, for programs.")
    message: Message = Field(description="Why, and what to do, for people.")
    observed_generation: int = Field(description="The generation of the spec that this describes.")
    last_transition_time: datetime = Field(description="When `status` last changed.")


class Progress(Document):
    """How far training has come."""

    step: Count = Field(0, description="Optimiser steps done.")
    total_steps: Count | None = Field(None, description="Steps in all, once the data is loaded.")
    activity: Activity = Field("loading", description="What rank 0 is doing.")
    reward: float | None = Field(None, description="Mean weighted reward of the newest batch.")
    mean_reward: float | None = Field(
        None, description="The same over the newer half of the batches, and at most 50 of them."
    )
    eta_seconds: Count | None = Field(None, description="Time left at the recent pace.")
    tokens_per_second: float | None = Field(
        None, description="Tokens generated a second over recent steps; in other kinds of run, read."
    )
    seconds: dict[Name, float] = Field(
        {}, max_length=8, description="Rank 0's time in each activity, over the steps that were not lost."
    )
    trainer_wait_share: Share | None = Field(
        None,
        description="With sidecars or a pool: the share of the time in which the trainer waited for "
        "completions and their rewards, over the last 20 batches.",
    )
    sampler_wait_share: Share | None = Field(
        None, description="The share of the servers' time in which they had no request, over those batches."
    )
    staleness: float | None = Field(
        None, ge=0, description="With overlap: the age in steps of the oldest token in those batches."
    )
    mean_staleness: float | None = Field(None, ge=0, description="The mean age of their tokens.")
    prompts: Count | None = Field(None, description="Rows that training uses.")
    dropped_prompts: Count | None = Field(None, description="Rows dropped as too long, empty or unreadable.")
    base_commit: Name | None = Field(
        None, description="The Hub's commit of the model that the run started from."
    )
    metrics: dict[Name, float] = Field(
        {}, max_length=MAX_METRICS, description="The newest finite metrics, under TRL's names."
    )
    waiting: Message | None = Field(None, description="Why the step waits, while it cannot go on.")
    waiting_for: Awaited | None = Field(None, description="What it lacks, if that is an outage.")


class Display(Document):
    """Progress as text, for `kubectl get`."""

    step: Name | None = Field(None, description="Step of total.")
    reward: Name | None = Field(None, description="The reward, rounded.")
    loss: Name | None = Field(None, description="The loss, rounded.")
    eta: Name | None = Field(None, description="Time left.")
    best: Name | None = Field(None, description="The best step, with its gain over step 0.")


class BenchmarkResult(Caveats):
    """How a benchmark of one model ended: with a score, or with an error."""

    name: Name = Field(description="The benchmark's alias or name.")
    score: float | None = Field(None, description="pass@1, or the mean reward.")
    stderr: float | None = Field(None, description="Its standard error, over problems.")
    problem_count: Count | None = Field(
        None, alias="problems", description="Distinct problems that it covers."
    )
    gain: float | None = Field(None, description="Mean difference from step 0, on the same problems.")
    gain_low: float | None = Field(None, description="Lower end of the gain's 95% interval.")
    gain_high: float | None = Field(None, description="Upper end of that interval.")
    verdict: Verdict | None = Field(None, description=VERDICT_DESCRIPTION)
    error: Brief | None = Field(None, description="Why there is no score.")
    failures: Count | None = Field(None, description="How often it has ended with no score.")
    retry_time: datetime | None = Field(
        None, description="When it runs again, unless something brings that forward."
    )
    observed_generation: int | None = Field(None, description="With a newer spec it runs again at once.")
    is_due: bool | None = Field(
        None, alias="due", description="Whether it is to run again, for the score or the gain that it lacks."
    )

    @property
    def text(self) -> str:
        """The score, with what it rests on."""
        if self.score is None:
            return "failed"
        coverage = self.coverage(self.problem_count)
        return f"{self.score:.3f} ± {self.stderr or 0:.3f}" + (f" ({coverage})" if coverage else "")


class Checkpoint(Document):
    """A saved model, or at step 0 the starting model."""

    step: Count = Field(description="The step after which it was saved.")
    path: Name | None = Field(
        None, description="The folder of its export, below the run's folder, until it is pruned."
    )
    repo: Name | None = Field(None, description="Its repository on the Hub, once published.")
    revision: Name | None = Field(None, description="Its branch there.")
    commit: Name | None = Field(None, description="The newest commit of that branch.")
    card_has_scores: bool | None = Field(None, description="Whether its model card shows its scores.")
    benchmarks: list[BenchmarkResult] = Field(
        [], max_length=MAX_BENCHMARKS, description="The benchmarks that have ended."
    )

    def result(self, label: str | None) -> BenchmarkResult | None:
        return next((result for result in self.benchmarks if result.name == label), None)


class Best(Document):
    """The checkpoint with the highest score, or the earliest of several. It can be the starting model."""

    step: Count = Field(description="Its step. It is 0 if no checkpoint has beaten the starting model.")
    benchmark: Name = Field(description="The benchmark that chose it.")
    score: float = Field(description="Its score.")
    gain: float | None = Field(None, description="Mean difference from step 0, on the same problems.")
    gain_low: float | None = Field(
        None,
        description="Lower end of the gain's 95% interval, widened for having picked the best of several.",
    )
    gain_high: float | None = Field(None, description="Upper end of that interval.")
    verdict: Verdict | None = Field(None, description=VERDICT_DESCRIPTION)
    is_beyond_noise: bool = Field(
        False, alias="beyondNoise", description="Whether that interval lies above 0."
    )
    baseline: Baseline | None = Field(
        None,
        description="For a retriever: the baseline that it beats least clearly. The interval is widened too.",
    )
    compared: Count = Field(description="Checkpoints that it was picked from.")
    through_step: Count = Field(description="The last step among them.")
    since_record: Count = Field(description="Scores in a row that beat neither it nor step 0.")

    @property
    def is_proven(self) -> bool:
        """Whether it beats step 0 beyond noise, and any baseline too."""
        return self.is_beyond_noise and (self.baseline is None or self.baseline.is_beaten)

    @property
    def text(self) -> str:
        """A few sentences for people."""
        if self.step == 0:
            return (
                f"Best on {self.benchmark}: step 0, the starting model, with {self.score:.3f}. No checkpoint "
                "has scored higher."
            )
        gain = gain_text(self) or "unknown, as step 0 has no score to compare with"
        if self.baseline:
            does = "beats" if self.baseline.is_beaten else "is not shown to beat"
            gain += f". It {does} plain similarity: {self.baseline.text}"
        return (
            f"Best on {self.benchmark}: step {self.step}, with {self.score:.3f}. Gain over step 0 (95% "
            f"interval for the best of {self.compared}): {gain}."
        )


class Release(Document):
    """The final model on the Hub."""

    step: Count = Field(description="Its step.")
    repo: Name = Field(description="The repository.")
    revision: Name = Field(description="Its branch.")
    commit: Name = Field(description="Its commit.")
    best_tag: Name | None = Field(None, description="The tag of the best checkpoint, if it has earned one.")
    is_outdated: bool | None = Field(
        None, alias="outdated", description="Whether scores have come since, which its card and tag lack."
    )


class Retry(Document):
    """An upload, a benchmark or a tidying of the volume whose Job has ended without a result."""

    task: Name = Field(description="Which, as in the names of its Jobs.")
    tries: Count = Field(description="Jobs so far.")
    failures: Count = Field(description="Those of them that failed, and were not just interrupted.")
    reason: Reason = Field(description="Why the last ended, for programs.")
    message: Brief = Field(description="Why, for people.")
    retry_time: datetime = Field(description="The earliest start of the next.")
    observed_generation: int = Field(description="A newer spec is tried at once.")


class Attempt(Document):
    """One start of the training pods."""

    number: int = Field(ge=1, description="Counts from 1.")
    kind: Backend = Field(description="Kind of its workload.")
    name: Name = Field(description="Name of its workload.")
    nodes: int | None = Field(None, ge=1, description="Its pods. A resize changes the next attempt's.")
    avoided_nodes: list[NodeName] | None = Field(
        None, max_length=MAX_BAD_NODES, description="The bad nodes that its pods are kept off."
    )
    start_time: datetime | None = Field(None, description="When all its trainers were running.")
    heartbeat_time: datetime | None = Field(
        None, description="When any rank last did work, to about 30 s, or up to 4 minutes in a large fleet."
    )
    silence_start_time: datetime | None = Field(None, description="Since when rank 0 has not answered.")


class Interruption(Document):
    """Why an attempt ended before training did."""

    attempt: int = Field(ge=1, description="The attempt that ended.")
    reason: Reason = Field(description="The cause, for programs.")
    message: Message = Field(description="The cause, with the rank and the end of its log where known.")
    rank: Count | None = Field(None, description="The rank where it began, or the first of its pod.")
    time: datetime = Field(description="When the operator saw it.")
    retry_time: datetime | None = Field(None, description="The earliest start of the next attempt.")


class GpuUsage(Document):
    """The GPUs that the run's pods have held: trainers with their sidecars, the pool and benchmarks."""

    hours: float = Field(
        ge=0, description="GPU hours up to `countTime`, over all attempts, with start-up and lost work."
    )
    gpus: Count = Field(description="GPUs held since then.")
    count_time: datetime = Field(description="When they were last counted.")

    def hours_at(self, now: datetime) -> float:
        return self.hours + self.gpus * max((now - self.count_time).total_seconds(), 0) / 3600


class Location(Document):
    """Where the run's files are."""

    claim_name: Name | None = Field(None, description="The volume claim.")
    folder: Name = Field(description="The run's folder on it, or below `spec.storage.url`.")
    url: str | None = Field(None, max_length=1024, description="That folder in object storage.")


class Origin(Document):
    """The export that `spec.model.fromRun` stands for."""

    run: Name = Field(description="The kind and name of the run that made it, and which export it is.")
    step: Count = Field(description="Its step. At 0 it is the model that that run started from.")
    claim_name: Name | None = Field(None, description="The volume claim.")
    path: str | None = Field(None, max_length=1024, description="Its folder on that claim.")
    url: str | None = Field(None, max_length=1024, description="Instead of those two: its URL in a store.")
    model: str | None = Field(
        None,
        max_length=4096,
        description="Instead of all those: that run's `model.name`, if it was the best.",
    )
    revision: str | None = Field(None, max_length=4096, description="The commit of it that that run loaded.")


class Inspection(Document):
    """How far preflight has come."""

    spec_digest: Name = Field(description="Of the spec that is checked. A change to it is checked anew.")
    layout_digest: Name | None = Field(None, description="Of the fields that a resize can change.")
    is_of_resize: bool | None = Field(
        None, alias="resized", description="Whether a resized run waits for its layout to pass."
    )
    waiting: Message | None = Field(
        None, description="Why the checks wait for object storage, while they do."
    )
    finished: list[Name] = Field([], max_length=4, description="Its Jobs that have given their results.")
    tries: Count = Field(0, description="Its Jobs that ended without a result.")
    failures: Count = Field(0, description="Those of them that failed, and were not just interrupted.")
    retry_time: datetime | None = Field(None, description="The earliest start of the next.")
    checks: list[Check] = Field([], max_length=MAX_CHECKS, description="The warnings and errors.")
    model_bytes: Count | None = Field(
        None, description="Size of the weights as vLLM gets them. Their volumes are sized from it."
    )


class Servers(Document):
    """The vLLM servers of a pool."""

    ready: Count = Field(description="Those whose vLLM has started.")
    replicas: Count = Field(description="Those that the spec asks for.")


class Status(Document):
    """What the operator has observed."""

    phase: Phase = Field(
        "Pending", description="A summary of the conditions. Succeeded and Failed are final."
    )
    observed_generation: int | None = Field(None, description="The generation of the spec last acted on.")
    conditions: list[Condition] = Field(
        [],
        max_length=32,
        description="Facts about the run, with reasons.",
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    origin: Origin | None = Field(None, description="The export that `spec.model.fromRun` stands for.")
    preflight: Inspection | None = Field(None, description="What the checks before training have found.")
    progress: Progress | None = Field(None, description="How far training has come.")
    display: Display | None = Field(None, description="Progress as text, for `kubectl get`.")
    checkpoints: list[Checkpoint] = Field(
        [], max_length=MAX_EXPORTS, description="Step 0, the best and the newest saved models, oldest first."
    )
    exported: list[Series] = Field([], max_length=MAX_SERIES, description="Every step that was exported.")
    is_export_list_final: bool | None = Field(
        None, alias="exportListFinal", description="Whether no more can come."
    )
    best: Best | None = Field(None, description="The best checkpoint so far.")
    release: Release | None = Field(None, description="The final model on the Hub.")
    pending_jobs: Count = Field(0, description="Uploads, benchmarks and tidyings that are due or running.")
    failed_benchmarks: Count = Field(0, description="Benchmarks that ended with no score.")
    retries: list[Retry] = Field([], max_length=MAX_RETRIES, description="Jobs that are being tried again.")
    storage: Location | None = Field(None, description="Where the run's files are.")
    attempt: Attempt | None = Field(None, description="The newest attempt.")
    pool: Servers | None = Field(None, description="The servers of that attempt's pool, while it has one.")
    saved_step: Count = Field(0, description="The furthest step that has had a checkpoint.")
    crashes: Count = Field(
        0, description="Attempts that counted against `restarts.limit` since that step was saved."
    )
    restarts: Count = Field(0, description="Attempts that ended by a crash, a stall or the loss of a pod.")
    active_seconds: Count = Field(0, description="Time that the trainers of all ended attempts ran.")
    gpu_usage: GpuUsage | None = Field(None, description="GPU hours used, once a pod has had a GPU.")
    goodput: Goodput | None = Field(None, description="Where the time went, once a pod has had a node.")
    bad_nodes: list[BadNode] | None = Field(
        None, max_length=MAX_BAD_NODES, description="Nodes that have failed their check, or been blamed."
    )
    bad_nodes_cleared_by: Name | None = Field(
        None, description="A digest of the annotation `grpo-operator.dev/clear-bad-nodes`, once acted on."
    )
    findings: list[Finding] = Field(
        [], max_length=16, description="What the diagnosis of learning has found."
    )
    last_interruption: Interruption | None = Field(None, description="Why an attempt last ended early.")
    start_time: datetime | None = Field(
        None, description="When a trainer first ran. It fixes part of the spec."
    )
    training_end_time: datetime | None = Field(None, description="When training ended, well or not.")
    completion_time: datetime | None = Field(None, description="When the run succeeded or failed.")

    @property
    def is_final(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def is_settled(self) -> bool:
        """Whether the run and its Jobs have all ended. A failed run still has Jobs for what it saved."""
        return self.is_final and not self.pending_jobs

    @property
    def winner(self) -> Best | None:
        """`best`, also for a status of the first release, in which step 0 could not win."""
        best = self.best
        start = self.result(0, best.benchmark) if best else None
        if best is None or start is None or start.score is None or best.score > start.score:
            return best
        counts = best.model_dump(
            by_alias=False, include={"benchmark", "compared", "through_step", "since_record"}
        )
        return Best(step=0, score=start.score, **counts)

    @property
    def current_interruption(self) -> Interruption | None:
        """`last_interruption`, unless another attempt has started since."""
        last = self.last_interruption
        return last if last and self.attempt and last.attempt == self.attempt.number else None

    def seconds_active(self, now: datetime) -> int:
        """The time that trainers have run, with that of the current attempt."""
        attempt = self.attempt
        if not (attempt and attempt.start_time) or self.training_end_time or self.current_interruption:
            return self.active_seconds
        return self.active_seconds + max(int((now - attempt.start_time).total_seconds()), 0)

    def goodput_at(self, now: datetime) -> Goodput | None:
        """With the time since the last count. For a run that no operator has counted, it is an estimate."""
        if self.goodput:
            return self.goodput.at(now)
        if not (active := self.seconds_active(now)):
            return None
        parts = estimated(self.progress.seconds if self.progress else {}, active)
        return Goodput(count_time=now).with_parts(parts, unsaved=0)

    def checkpoint(self, step: int) -> Checkpoint | None:
        return next((checkpoint for checkpoint in self.checkpoints if checkpoint.step == step), None)

    def result(self, step: int, label: str | None) -> BenchmarkResult | None:
        checkpoint = self.checkpoint(step)
        return checkpoint.result(label) if checkpoint else None

    def condition(self, type_: str) -> Condition | None:
        return next((condition for condition in self.conditions if condition.type == type_), None)
