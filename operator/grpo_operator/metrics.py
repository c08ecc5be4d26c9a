"""Prometheus metrics. Those of runs are read from their statuses, so they go with the run."""

from collections.abc import Iterator
from datetime import datetime
from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from grpo_api.findings import FindingReason
from grpo_api.status import Phase, Progress, Status

LEADER = Gauge("grpo_operator_leader", "1 in the replica that holds the Lease.")
RECONCILES = Counter(
    "grpo_operator_reconciles", "Reconciles of a run or a sweep, by how they ended.", ["result"]
)
RECONCILE_SECONDS = Histogram("grpo_operator_reconcile_seconds", "Duration of a reconcile.")
PENDING = Gauge("grpo_operator_pending_reconciles", "Reconciles that are queued or running.")
for _result in ("ok", "conflict", "error"):
    RECONCILES.labels(_result)

# The name after grpo_run_, its label beside namespace, kind and run, and its meaning.
FAMILIES = {
    "phase": ("phase", "1 for the run's phase."),
    "step": (None, "Optimiser steps done."),
    "total_steps": (None, "Steps in all."),
    "last_progress_timestamp_seconds": (None, "When any rank last did work."),
    "stalled": (None, "1 from a stall until training moves again."),
    "activity_seconds": ("activity", "Rank 0's time in each activity, over the steps that were not lost."),
    "reward": (None, "Mean weighted reward of the newest batch."),
    "reward_part": ("reward", "Mean of each reward in the newest batch."),
    "trainer_metric": ("metric", "The newest loss, KL, lengths and so on, under TRL's names."),
    "tokens_per_second": (None, "Tokens generated a second, over recent steps."),
    "restarts_total": (None, "Attempts that ended by a crash, a stall or the loss of a pod."),
    "goodput_ratio": (None, "The share of allocated time that went into steps that were kept."),
    "allocated_seconds": ("part", "The time in which training pods have had nodes, by what it went into."),
    "avoided_node": ("node", "1 for each node that the run has found bad."),
    "slow_rank": (None, "1 while one rank is always the slowest."),
    "wait_ratio": (
        "side",
        "The share of recent time in which the trainer or the samplers waited.",
    ),
    "staleness_steps": ("statistic", "The max and the mean age of the tokens in recent batches."),
    "gpu_hours": (None, "GPU hours used, over all attempts, with the pool and benchmarks."),
    "gpus": (None, "GPUs that the run's pods hold."),
    "finding": ("reason", "1 for each finding of the diagnosis."),
    "waiting_for_grader": (None, "1 while a step waits for the sandbox or a judge."),
    "waiting_for_samplers": (None, "1 while a step waits because no vLLM server is ready."),
    "waiting_for_storage": (None, "1 while training waits for object storage."),
    "grading_outages": (None, "Completions of the newest batch that could not be graded."),
    "benchmark_score": ("benchmark", "The score of the newest checkpoint that has one."),
    "benchmark_stderr": ("benchmark", "Its standard error."),
    "best_step": (None, "The step of the best checkpoint."),
    "upload_failing": (None, "1 while publishing fails or cannot start."),
    "pending_jobs": (None, "Uploads, benchmarks and tidyings that are due or running."),
}

Sample = tuple[str, str | None, float | None]
"""A family, the value of its label, and the number if there is one."""


def _of_progress(progress: Progress, *, is_running: bool) -> Iterator[Sample]:
    yield "step", None, progress.step
    yield "total_steps", None, progress.total_steps
    yield "reward", None, progress.reward
    yield "tokens_per_second", None, progress.tokens_per_second if is_running else 0
    yield (
        "waiting_for_grader",
        None,
        progress.waiting is not None and progress.waiting_for in (None, "Grader"),
    )
    yield "waiting_for_samplers", None, progress.waiting_for == "Samplers"
    yield "waiting_for_storage", None, progress.waiting_for == "Storage"
    if is_running:
        yield "wait_ratio", "trainer", progress.trainer_wait_share
        yield "wait_ratio", "samplers", progress.sampler_wait_share
        yield "staleness_steps", "max", progress.staleness
        yield "staleness_steps", "mean", progress.mean_staleness
    yield "grading_outages", None, progress.metrics.get("grading/outages", 0) * is_running
    yield from (("activity_seconds", activity, seconds) for activity, seconds in progress.seconds.items())
    for name, value in progress.metrics.items():
        if name.startswith("rewards/") and name.endswith("/mean"):
            yield "reward_part", name.removeprefix("rewards/").removesuffix("/mean"), value
        else:
            yield "trainer_metric", name, value


def samples(status: Status, now: datetime) -> Iterator[Sample]:
    stalled, published = status.condition("Stalled"), status.condition("Published")
    heartbeat, found = status.attempt and status.attempt.heartbeat_time, {f.reason for f in status.findings}
    yield from (("phase", phase, phase == status.phase) for phase in get_args(Phase))
    yield from (("finding", reason, reason in found) for reason in get_args(FindingReason))
    yield "last_progress_timestamp_seconds", None, heartbeat.timestamp() if heartbeat else None
    yield "stalled", None, stalled is not None and stalled.status == "True"
    yield "restarts_total", None, status.restarts
    if (goodput := status.goodput_at(now)) and goodput.allocated_seconds:
        yield "goodput_ratio", None, goodput.share
        yield from (("allocated_seconds", part, seconds) for part, seconds in goodput.parts().items())
    yield from (
        ("avoided_node", node.name, 1) for node in status.bad_nodes or () if node.state != "Suspected"
    )
    yield "slow_rank", None, (slow := status.condition("SlowRank")) is not None and slow.status == "True"
    yield "best_step", None, status.winner.step if status.winner else None
    yield "upload_failing", None, published is not None and published.reason not in ("UpToDate", "Uploading")
    yield "pending_jobs", None, status.pending_jobs
    if status.gpu_usage:
        yield "gpu_hours", None, status.gpu_usage.hours_at(now)
        yield "gpus", None, status.gpu_usage.gpus
    newest = {r.name: r for entry in status.checkpoints for r in entry.benchmarks if r.score is not None}
    for name, result in newest.items():
        yield "benchmark_score", name, result.score
        yield "benchmark_stderr", name, result.stderr
    if status.progress:
        yield from _of_progress(status.progress, is_running=status.phase == "Running")
