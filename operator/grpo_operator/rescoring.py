"""When a benchmark that ended with no score runs again, and what becomes of its export meanwhile."""

from collections.abc import Collection
from datetime import datetime, timedelta

from grpo_api.run_spec import RunSpec
from grpo_api.status import MAX_EXPORTS, BenchmarkResult, Checkpoint, Status
from grpo_operator import ledger
from grpo_operator.causes import Cause
from grpo_operator.status import changed

MAX_UNSCORED_EXPORTS = 32
_FIRST_WAIT, _LONGEST_WAIT = timedelta(minutes=10), timedelta(hours=6)
# A step that still fails after this, while others get their scores, has a cause of its own.
_HOPEFUL_FAILURES = 3


def _with_results(status: Status, results: dict[tuple[int, str], BenchmarkResult]) -> Status:
    """Replaces these, each known by its step and its name."""
    entries = [
        entry.model_copy(
            update={"benchmarks": [results.get((entry.step, each.name), each) for each in entry.benchmarks]}
        )
        for entry in status.checkpoints
    ]
    return changed(status, checkpoints=entries) if results else status


def _failed(status: Status) -> dict[tuple[int, str], BenchmarkResult]:
    """Those whose model is still there to be scored."""
    return {
        (entry.step, result.name): result
        for entry in status.checkpoints
        for result in entry.benchmarks
        if result.error and not result.is_due and (entry.path or entry.step == 0)
    }


def failure(
    name: str, error: str, before: BenchmarkResult | None, status: Status, generation: int, now: datetime
) -> BenchmarkResult:
    """The result of a benchmark that is given up for now. After training, time alone brings no retry."""
    if before and before.score is not None:  # it only lacks its gain
        return before.model_copy(update={"is_due": False})
    failures = (before.failures or 1) + 1 if before else 1
    wait = min(_FIRST_WAIT * 2 ** min(failures - 1, 16), _LONGEST_WAIT)
    return BenchmarkResult(
        name=name,
        error=error,
        failures=failures,
        retry_time=None if status.training_end_time else now + wait,
        observed_generation=generation,
    )


def after_score(status: Status, label: str, now: datetime) -> Status:
    """A score shows that what made the same benchmark fail at other steps may be gone."""
    hopeful = {
        key: result.model_copy(update={"retry_time": now})
        for key, result in _failed(status).items()
        if result.name == label and (result.failures or 1) <= _HOPEFUL_FAILURES
    }
    return _with_results(status, hopeful)


def all_reopened(status: Status) -> Status:
    """For a run that its user has changed, or started again."""
    if not status.exported and status.phase == "Failed":
        return status
    due = {key: result.model_copy(update={"is_due": True}) for key, result in _failed(status).items()}
    return changed(_with_results(status, due), pending_jobs=status.pending_jobs + len(due))


def _lacks_gain(entry: Checkpoint, result: BenchmarkResult, status: Status) -> bool:
    """Whether it was scored while step 0 was not. Its Job then needs no export, and only compares."""
    baseline = status.result(0, result.name) if entry.step else None
    has_recovered = baseline is not None and baseline.score is not None and bool(baseline.failures)
    return has_recovered and result.score is not None and result.gain is None and result.is_due is None


def reopened(status: Status, generation: int, now: datetime, held: Collection[tuple[int, str]]) -> Status:
    """Marks the benchmarks that are to run again, but for those whose last Job is still there."""

    def is_due(result: BenchmarkResult) -> bool:
        has_waited = result.retry_time is not None and (result.retry_time <= now or status.training_end_time)
        return bool(has_waited) or result.observed_generation != generation

    due = {key: result for key, result in _failed(status).items() if is_due(result)}
    due |= {
        (entry.step, result.name): result
        for entry in status.checkpoints
        for result in entry.benchmarks
        if _lacks_gain(entry, result, status)
    }
    return _with_results(
        status,
        {key: each.model_copy(update={"is_due": True}) for key, each in due.items() if key not in held},
    )


def next_time(status: Status) -> datetime | None:
    return min(filter(None, (result.retry_time for result in _failed(status).values())), default=None)


def backlog(status: Status, spec: RunSpec) -> Cause | None:
    """Why training must wait, if it must: such exports are never removed, and would fill the volume."""
    waiting = [entry for entry in status.checkpoints if ledger.awaits_score(entry, spec)]
    is_list_stuck = (
        len(status.checkpoints) == MAX_EXPORTS
        and all(len(entry.benchmarks) == len(spec.benchmarks) for entry in status.checkpoints)
        and not ledger.spent(status, spec)
    )
    if len(waiting) < MAX_UNSCORED_EXPORTS and not (waiting and is_list_stuck):
        return None
    error = next(result.error for result in waiting[-1].benchmarks if result.error)
    return Cause(
        "TooManyUnscored",
        f"{len(waiting)} exports are kept, since a benchmark failed on them, and there is no room for more. "
        f"Fix the cause, or set spec.evaluation.keepUnscored to false to have them removed. {error}",
    )
