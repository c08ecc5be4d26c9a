"""Counts the GPU hours of a run from the times of its pods.

The status holds the hours up to one moment, and the GPUs that were held then. So it needs a write only when
their number changes, and an operator that was away catches up from the pods.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.status import GpuUsage, Status
from grpo_operator.draft import Draft
from grpo_operator.views import Pod

_NEVER = datetime.min.replace(tzinfo=UTC)
# For a pod that has gone without being seen to end. After a longer gap it was the operator that was away.
_LONGEST_GUESS = timedelta(minutes=5)


@dataclass(frozen=True)
class _Holding:
    """A pod has its GPUs from when a node takes it, so also while it pulls its image."""

    gpus: int
    start: datetime
    end: datetime | None
    deletion: datetime | None

    def is_held_at(self, time: datetime) -> bool:
        return self.start <= time and (self.end is None or self.end > time)

    def seconds_between(self, since: datetime, until: datetime) -> float:
        return self.gpus * max((min(self.end or until, until) - max(self.start, since)).total_seconds(), 0)


def _resource_names(spec: RunSpec) -> set[str]:
    pool = spec.rollout.pool if isinstance(spec, GRPORunSpec) else None
    of_pool = {pool.gpu_resource_name} if pool and pool.gpu_resource_name else set()
    return {spec.workers.gpu_resource_name, *of_pool}


def _holding(pod: Pod, resource_names: set[str]) -> _Holding | None:
    gpus = sum(pod.devices.get(name, 0) for name in resource_names)
    if not (gpus and pod.start_time):
        return None
    return _Holding(gpus, pod.start_time, pod.end_time, pod.deletion_request_time)


def _is_written_anyway(old: Status, new: Status) -> bool:
    """While a run trains, the heartbeat of its attempt makes this true about twice a minute."""
    return (old.phase, old.attempt, old.pending_jobs) != (new.phase, new.attempt, new.pending_jobs)


def count(draft: Draft) -> None:
    """Comes last in a plan. It counts every pod that asks for a GPU: trainers, the pool and benchmarks."""
    names, old = _resource_names(draft.spec), draft.status.gpu_usage
    holdings = [holding for pod in draft.observed.pods() if (holding := _holding(pod, names))]
    hours, held_before, since = (old.hours, old.gpus, old.count_time) if old else (0.0, 0, _NEVER)
    now = max(draft.now, since)  # the last leader's clock may have been ahead

    seconds = sum(holding.seconds_between(since, now) for holding in holdings)
    # Times are in whole seconds, so a pod that ended in the second of the last count may have been in it.
    gone = held_before - sum(each.gpus for each in holdings if each.is_held_at(since) or each.end == since)
    seconds += max(gone, 0) * min(now - since, _LONGEST_GUESS).total_seconds()
    # No pass follows the one that settles a run, so the last seconds of pods that linger are not counted.
    held = 0 if draft.status.is_settled else sum(each.gpus for each in holdings if each.is_held_at(now))

    is_leaving = any(each.deletion and since < each.deletion <= now for each in holdings)
    if held != held_before or (seconds and (is_leaving or _is_written_anyway(draft.stored, draft.status))):
        draft.set(gpu_usage=GpuUsage(hours=round(hours + seconds / 3600, 6), gpus=held, count_time=now))


def released(usage: GpuUsage | None, time: datetime | None) -> GpuUsage | None:
    """The usage of a run whose pods have all ended: at that time, or else at the last count."""
    if usage is None:
        return None
    end = max(time or usage.count_time, usage.count_time)
    return GpuUsage(hours=round(usage.hours_at(end), 6), gpus=0, count_time=end)
