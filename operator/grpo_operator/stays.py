"""The time for which a pod has a node, from which GPU hours and goodput are counted."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from grpo_operator.views import Pod

LONGEST_GUESS = timedelta(minutes=5)
"""For a pod that has gone without being seen to end. After longer, it was the operator that was down."""


@dataclass(frozen=True)
class Stay:
    """It begins when a node takes the pod, so before its image is pulled."""

    attempt: int
    start: datetime
    end: datetime | None

    def covers(self, time: datetime) -> bool:
        """Times are in whole seconds, so a pod that ended in that second may still have been there."""
        return self.start <= time and (self.end is None or time <= self.end)

    def seconds_between(self, since: datetime, until: datetime) -> float:
        return max((min(self.end or until, until) - max(self.start, since)).total_seconds(), 0)


def stay_of(pod: Pod) -> Stay | None:
    return Stay(pod.attempt, pod.start_time, pod.end_time) if pod.start_time else None
