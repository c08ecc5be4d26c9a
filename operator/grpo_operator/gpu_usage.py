"""Counts the GPU hours of a run from the times of its pods.

The status holds the hours up to one moment, and the GPUs that were held then. So it needs a write only when
their number changes, and an operator that was down catches up from the pods.
"""

from datetime import UTC, datetime

from grpo_api.status import GpuUsage, Status
from grpo_operator.draft import Draft
from grpo_operator.resources import pool
from grpo_operator.stays import LONGEST_GUESS, stay_of

_NEVER = datetime.min.replace(tzinfo=UTC)


def _is_written_anyway(old: Status, new: Status) -> bool:
    """While a run trains, the heartbeat of its attempt makes this true now and then."""
    return (old.phase, old.attempt, old.pending_jobs) != (new.phase, new.attempt, new.pending_jobs)


def count(draft: Draft) -> None:
    """Comes last in a plan. It counts every pod that asks for a GPU: trainers, the pool and benchmarks."""
    names, old = pool.gpu_resource_names(draft.run), draft.status.gpu_usage
    asking = ((pod, sum(pod.devices.get(name, 0) for name in names)) for pod in draft.observed.pods())
    holders = [(pod, gpus, stay) for pod, gpus in asking if gpus and (stay := stay_of(pod))]
    hours, held_before, since = (old.hours, old.gpus, old.count_time) if old else (0.0, 0, _NEVER)
    now = max(draft.now, since)  # the last leader's clock may have been ahead

    seconds = sum(gpus * stay.seconds_between(since, now) for _, gpus, stay in holders)
    gone = held_before - sum(gpus for _, gpus, stay in holders if stay.covers(since))
    seconds += max(gone, 0) * min(now - since, LONGEST_GUESS).total_seconds()
    held = sum(gpus for _, gpus, stay in holders if stay.covers(now) and stay.end != now)
    if draft.status.is_settled:  # no pass follows, so the last seconds of pods that linger are not counted
        held = 0

    deletions = filter(None, (pod.deletion_request_time for pod, _, _ in holders))
    is_leaving = any(since < deletion <= now for deletion in deletions)
    if held != held_before or (seconds and (is_leaving or _is_written_anyway(draft.stored, draft.status))):
        draft.set(gpu_usage=GpuUsage(hours=round(hours + seconds / 3600, 6), gpus=held, count_time=now))


def released(usage: GpuUsage | None, time: datetime | None) -> GpuUsage | None:
    """The usage of a run whose pods have all ended: at that time, or else at the last count."""
    if usage is None:
        return None
    end = max(time or usage.count_time, usage.count_time)
    return GpuUsage(hours=round(usage.hours_at(end), 6), gpus=0, count_time=end)
