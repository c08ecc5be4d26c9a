"""Books each of rank 0's seconds to one part of the timesheet, over all attempts."""

import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from grpo_api.goodput import FIELDS, Part, Parts, Timesheet, estimated
from grpo_trainer.core.numbers import is_finite

STALLED = "stalled_seconds"
"""The metric of a step that has stalled: so much of its generating, grading, updating and syncing."""
# An attempt that ends after this long with no work has hung, though not yet for long enough to be restarted.
_HANG_SECONDS = 60
_NOW = partial(datetime.now, UTC)


def activity_seconds(row: Mapping[str, Any]) -> dict[str, float]:
    """The time of each activity in a step's metrics."""
    times = {name: spent for name, spent in row.items() if name.startswith("time/") and is_finite(spent)}
    return {name.removeprefix("time/"): spent for name, spent in times.items()}


def _of_steps(rows: Iterable[Mapping[str, Any]]) -> Parts:
    seconds: dict[str, float] = {}
    stalled = 0.0
    for row in rows:
        for activity, spent in activity_seconds(row).items():
            seconds[activity] = seconds.get(activity, 0) + spent
        stalled += row[STALLED] if is_finite(row.get(STALLED)) else 0
    parts = estimated(seconds)
    return parts | {"Kept": parts["Kept"] - stalled, "Stalls": stalled}


class Timekeeper:
    """Any thread may call each method."""

    def __init__(
        self, stall_seconds: float, clock: Callable[[], float], now: Callable[[], datetime] = _NOW
    ) -> None:
        self._stall_seconds, self._clock, self._now = stall_seconds, clock, now
        self._lock = threading.Lock()
        self.keep: Callable[[Timesheet], None] = lambda _: None
        """Leaves a timesheet for the next attempt."""
        self._parts: Parts = dict.fromkeys(FIELDS, 0.0)
        self._booked_at = clock()
        self._part: Part = "StartUp"
        self._quiet = 0.0
        """What has been booked to that part since any rank last did work."""
        self._stalled_in_step = 0.0
        self._kept_until: dict[int, float] = {}
        """By step, of those that no checkpoint holds."""
        self._saved = 0.0
        self._has_taken_over = False
        self._training_start_time: datetime | None = None
        self._earlier_end_time: datetime | None = None

    def take_over(self, earlier: Timesheet | None, rows: Iterable[Mapping[str, Any]]) -> None:
        """`rows` are the metrics of the steps that stand. What else the earlier attempts kept is lost."""
        before = _of_steps(rows)
        if earlier:
            kept, lost = before["Kept"], max(earlier.kept_seconds - before["Kept"], 0)
            before = earlier.parts() | {"Kept": kept, "Redone": earlier.redone_seconds + lost}
        with self._lock:
            self._parts = {part: own + before[part] for part, own in self._parts.items()}
            self._saved, self._has_taken_over = before["Kept"], True
            self._earlier_end_time = earlier.time if earlier else None

    def book(self, part: Part, *, idle_seconds: float, is_outage: bool) -> None:
        """The time since the last call went into `part`, unless the run has stalled."""
        with self._lock:
            now = self._clock()
            elapsed, self._booked_at = now - self._booked_at, now
            self._parts[part] += elapsed
            quiet_before, self._part = self._quiet if part == self._part else 0, part
            if part == "StartUp":
                return
            self._training_start_time = self._training_start_time or self._now() - timedelta(seconds=elapsed)
            self._quiet = min(quiet_before + elapsed, idle_seconds)
            # A process that was frozen may be at work again by the time that it is asked.
            stalled = elapsed if is_outage or elapsed > self._stall_seconds else 0
            if idle_seconds > self._stall_seconds:
                stalled = max(stalled, self._quiet)
            if stalled:
                self._parts[part] -= stalled
                self._parts["Stalls"] += stalled
                self._stalled_in_step += stalled if part == "Kept" else 0
                self._quiet = 0

    def end_step(self, step: int) -> dict[str, float]:
        """Returns what the step's metrics need beside the times of its activities."""
        with self._lock:
            self._kept_until[step] = self._parts["Kept"]
            stalled, self._stalled_in_step = round(self._stalled_in_step, 3), 0
        return {STALLED: stalled} if stalled else {}

    def saved(self, step: int) -> None:
        with self._lock:
            self._saved = self._kept_until.get(step, self._saved)
            self._kept_until = {later: kept for later, kept in self._kept_until.items() if later > step}

    def sheet(self, *, as_if_last: bool = False) -> Timesheet | None:
        """None until it has taken over."""
        with self._lock:
            if not self._has_taken_over:
                return None
            parts = dict(self._parts)
            if (
                as_if_last
                and self._part != "StartUp"
                and self._quiet > min(_HANG_SECONDS, self._stall_seconds / 2)
            ):
                parts[self._part] -= self._quiet
                parts["Stalls"] += self._quiet
            return Timesheet(
                time=self._now(),
                training_start_time=self._training_start_time,
                earlier_end_time=self._earlier_end_time,
            ).with_parts(parts, unsaved=parts["Kept"] - self._saved)

    def hand_in(self) -> None:
        """The attempt may be killed before it can do so again."""
        if sheet := self.sheet(as_if_last=True):
            self.keep(sheet)
