"""Works out from a run's rows for how long its trainer and its samplers wait for each other."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice

OUTAGE = "outage"
"""Is 1 in the row of a step during which a rank had no grader or no server."""
STALENESS = "sampling/staleness"
MEAN_STALENESS = "sampling/mean_staleness"
_LATE = "sampling/late_wait_seconds"
SERVERS, _LOST = "samplers/ready", "samplers/lost"
_SERVED, _IDLE = "samplers/seconds", "samplers/idle_seconds"
_UNGRADED = "grading/outages"
WAIT_METRICS = (OUTAGE, STALENESS, MEAN_STALENESS, _LATE, SERVERS, _LOST, _SERVED, _IDLE, _UNGRADED)
"""What this reads of a row, beside its times, its attempt and its reward."""

# The curves that follow from them.
TRAINER_WAITS, SAMPLERS_WAIT = "waits/trainer", "waits/samplers"

_RECENT_BATCHES = 20
_KEPT_BATCHES = 1000
# A large pool on spot machines is never quite the same for long.
_SERVER_TOLERANCE = 0.1


def _share(part: float, whole: float) -> float:
    return min(part / whole, 1) if whole else 0


@dataclass(frozen=True)
class Span:
    """The time from one batch's arrival at the trainer to a later one's. Durations are in seconds."""

    first_step: int
    last_step: int
    batches: int = 0
    seconds: float = 0
    """Of the trainer, as are the next four."""
    waited: float = 0
    grading: float = 0
    """The part of the wait that came after the completions."""
    late: float = 0
    """The part of the wait that the bound on staleness caused."""
    updating: float = 0
    served: float = 0
    """Summed over the servers, as is the next."""
    idle: float = 0
    staleness: float | None = None
    """In steps, of the oldest token. Only a run with overlap has it."""
    mean_staleness: float | None = None
    servers: int = 0
    """At its end."""
    attempt: float = 0
    had_outage: bool = False

    @property
    def trainer_share(self) -> float:
        return self.share_of(self.waited)

    @property
    def sampler_share(self) -> float | None:
        """None in a folder from before servers were timed."""
        return _share(self.idle, self.served) if self.served else None

    def share_of(self, seconds: float) -> float:
        return _share(seconds, self.seconds)

    def then(self, later: "Span") -> "Span":
        """This span and a later one as one."""
        batches = self.batches + later.batches
        oldest = [each.staleness for each in (self, later) if each.staleness is not None]
        means = [(s.mean_staleness, s.batches) for s in (self, later) if s.mean_staleness is not None]
        weight = sum(count for _, count in means)
        return Span(
            first_step=self.first_step,
            last_step=later.last_step,
            batches=batches,
            seconds=self.seconds + later.seconds,
            waited=self.waited + later.waited,
            grading=self.grading + later.grading,
            late=self.late + later.late,
            updating=self.updating + later.updating,
            served=self.served + later.served,
            idle=self.idle + later.idle,
            staleness=max(oldest, default=None),
            mean_staleness=sum(mean * count for mean, count in means) / weight if weight else None,
            servers=later.servers,
            attempt=later.attempt,
            had_outage=self.had_outage or later.had_outage,
        )


def _span_of(step: int, row: Mapping[str, float]) -> Span:
    def known(name: str) -> float | None:
        return row[name] if 0 <= row.get(name, math.nan) <= 2**53 else None

    def amount(name: str) -> float:
        return known(name) or 0

    waited = amount("time/generating") + amount("time/grading")
    return Span(
        first_step=step,
        last_step=step,
        batches=int("reward" in row or _SERVED in row),
        seconds=waited + sum(amount(f"time/{name}") for name in ("updating", "syncing", "saving")),
        waited=waited,
        grading=amount("time/grading"),
        late=min(amount(_LATE), waited),
        updating=amount("time/updating"),
        served=amount(_SERVED),
        idle=amount(_IDLE),
        staleness=known(STALENESS),
        mean_staleness=known(MEAN_STALENESS),
        servers=round(amount(SERVERS)),
        attempt=amount("attempt"),
        had_outage=bool(amount(OUTAGE) or amount(_UNGRADED)),
    )


def _joined(newest_first: Iterable[Span]) -> Iterator[Span]:
    """Yields the newest span, then the newest two as one, and so on."""
    joined = None
    for span in newest_first:
        joined = span.then(joined) if joined else span
        yield joined


class Waits:
    """Grows a row at a time, and keeps a span for each recent batch.

    It leaves out the time up to each attempt's first batch, in which vLLM starts and nothing can overlap. It
    is only for samplers with devices of their own: a trainer that samples by itself waits for nobody.
    """

    def __init__(self) -> None:
        self._spans: deque[Span] = deque(maxlen=_KEPT_BATCHES)
        self._open: Span | None = None
        """The steps since the last that took a batch."""
        self._attempt: float | None = None
        self._is_starting = True
        self.overall: Span | None = None

    def add(self, step: int, row: Mapping[str, float]) -> dict[str, float]:
        """Returns the shares of the batch that this step has taken, if it has, as metrics."""
        span = _span_of(step, row)
        if span.attempt != self._attempt:
            self._attempt, self._open, self._is_starting = span.attempt, None, True
        self._open = span = self._open.then(span) if self._open else span
        if not span.batches:
            return {}
        was_starting, self._is_starting, self._open = self._is_starting, False, None
        if was_starting or not span.seconds:
            return {}
        if row.get(_LOST, 0) > _SERVER_TOLERANCE * span.servers:
            span = replace(span, had_outage=True)
        self._spans.append(span)
        self.overall = self.overall.then(span) if self.overall else span
        shares = {TRAINER_WAITS: span.trainer_share, SAMPLERS_WAIT: span.sampler_share}
        return {name: share for name, share in shares.items() if share is not None}

    def recent(self) -> Span | None:
        """The newest batches, of whichever attempts."""
        last = deque(islice(_joined(reversed(self._spans)), _RECENT_BATCHES), maxlen=1)
        return last[0] if last else None

    def steady(self, *, least_batches: int, least_seconds: float) -> Span | None:
        """The newest batches, and more until they are that many and that long, if there are enough.

        It goes no further back than an outage, a change in the number of servers, or the start of the
        attempt, at which the spec may have changed.
        """
        last = None
        for last in _joined(self._alike()):
            if last.batches >= max(least_batches, _RECENT_BATCHES) and last.seconds >= least_seconds:
                break
        return last if last and last.batches >= least_batches and last.seconds >= least_seconds else None

    def _alike(self) -> Iterator[Span]:
        """Yields spans, newest first."""
        for span in reversed(self._spans):
            servers = self._spans[-1].servers
            is_resized = abs(span.servers - servers) > _SERVER_TOLERANCE * servers
            if span.had_outage or is_resized or span.attempt != self._attempt:
                return
            yield span
