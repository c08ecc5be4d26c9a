"""Counts and shows bad rows and failures of users' functions, and ends a run whose function keeps failing."""

import logging
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.judge import reward as judge
from grpo_trainer.rewards.samples import Grade, Mark, Sample

logger = logging.getLogger(__name__)

_FAILED_BATCHES_IN_A_ROW = 3
_ALWAYS_SHOWN = 5


def is_function_failure(mark: Mark) -> bool:
    """Whether a user's function, or a judge, has failed on the completion."""
    return mark.detail is not None and mark.event not in ("bad_rows", "broken_tests")


@dataclass
class Tally:
    """How one reward has fared on some completions."""

    label: str
    graded: int = 0
    events: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    """The completions on which a user's function failed."""
    last_failure: Mark | None = None


def _joined(tallies: Iterable[Tally]) -> list[Tally]:
    totals: dict[str, Tally] = {}
    for tally in tallies:
        total = totals.setdefault(tally.label, Tally(tally.label))
        total.graded += tally.graded
        total.failed += tally.failed
        total.last_failure = tally.last_failure or total.last_failure
    return list(totals.values())


class Mishaps:
    """Keeps a grader's tallies. It logs the first few mishaps of each kind, and then ever fewer."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels, self._lock = labels, threading.Lock()
        self._tallies = [Tally(label) for label in labels]
        self._seen: Counter[tuple[str, str | None]] = Counter()

    def note(self, samples: Sequence[Sample], grades: Sequence[Grade]) -> None:
        distinct: dict[str, tuple[str, str | None, str]] = {}
        with self._lock:
            for sample, grade in zip(samples, grades, strict=True):
                for tally, mark in zip(self._tallies, grade.marks, strict=True):
                    tally.graded += 1
                    if mark.event:
                        tally.events[mark.event] += 1
                    tally.events.update(mark.costs)
                    if is_function_failure(mark):
                        tally.failed += 1
                        tally.last_failure = mark
                    if mark.detail:
                        distinct.setdefault(mark.detail, (tally.label, mark.event, sample.place))
            for detail, (label, event, place) in distinct.items():
                self._seen[label, event] += 1
                count = self._seen[label, event]
                is_power_of_two = count.bit_count() == 1
                if count <= _ALWAYS_SHOWN or is_power_of_two:
                    logger.warning("%s", f"{place}: {detail}" if place else detail)

    def take_tallies(self) -> list[Tally]:
        with self._lock:
            taken, self._tallies = self._tallies, [Tally(label) for label in self._labels]
        return taken


def _error(mark: Mark, how_often: str) -> Exception:
    summary = (mark.detail or "").partition("\n")[0]
    if mark.event == "outages":
        return Outage(f"A service was down for {how_often}: {summary} Check that service, then try again.")
    if mark.event in judge.FAILURES:  # its summary has the fix
        return RewardError(f"A reward failed on {how_often}: {summary}")
    fix = (
        "Fix the function, or raise the reward's timeoutSeconds"
        if mark.event == "reward_timeouts"
        else "Fix the function; it should return a low value for a completion that it cannot read"
    )
    return RewardError(f"A reward failed on {how_often}: {summary} {fix}.")


def require_a_success(tallies: Iterable[Tally]) -> None:
    """Raises if a user's function has failed on every completion."""
    for tally in _joined(tallies):
        if tally.last_failure and tally.failed == tally.graded:
            raise _error(tally.last_failure, "every completion")


class FailureWatch:
    """Ends a run in which a user's function fails on most completions, batch after batch."""

    def __init__(self, batches_of_run: int | None) -> None:
        self._limit = min(_FAILED_BATCHES_IN_A_ROW, batches_of_run or _FAILED_BATCHES_IN_A_ROW)
        self._streaks: Counter[str] = Counter()

    def note_batch(self, tallies: Iterable[Tally]) -> None:
        """Takes the tallies of all ranks, so that all raise together."""
        for tally in _joined(tallies):
            has_mostly_failed = 2 * tally.failed > tally.graded
            self._streaks[tally.label] = self._streaks[tally.label] + 1 if has_mostly_failed else 0
            if tally.last_failure and self._streaks[tally.label] >= self._limit:
                how_often = (
                    f"most completions of {self._limit} batches in a row "
                    f"({tally.failed} of {tally.graded} in the last)"
                )
                raise _error(tally.last_failure, how_often)
