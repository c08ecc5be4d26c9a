"""Keeps what a rank is doing and how far training has come, and makes the progress document of it."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

from grpo_api.findings import Finding
from grpo_api.goodput import part_of
from grpo_api.pins import is_commit
from grpo_api.redaction import redacted
from grpo_api.reports import ProgressReport, Pulse, SlowRank
from grpo_api.series import Series, pack
from grpo_api.status import MAX_EXPORTS, MAX_MESSAGE_CHARS, MAX_METRICS, Activity, Awaited, Progress
from grpo_trainer.core.numbers import is_finite
from grpo_trainer.health.waits import OUTAGE, Span
from grpo_trainer.runtime.timekeeper import Timekeeper, activity_seconds

_REWARDS_AVERAGED = 50
# Enough to even out steps that generate against steps that reuse completions.
_PACE_STEPS = 32
# A rank that has not been heard from for this long no longer vouches for a wait.
_FRESH_SECONDS = 30

Part = Literal["sampler", "rewards"]
"""What can work beside the main thread."""
# A part's work is the run's progress only while the main thread waits for it. Otherwise a sampler that runs
# ahead would hide a learner that hangs.
_AWAITED: dict[Activity, tuple[Part, ...]] = {
    "loading": ("rewards",),
    "generating": ("sampler", "rewards"),
    "grading": ("rewards",),
}
# Training goes on while the store is down, until it has to load or to save.
_NEED_STORAGE: tuple[Activity, ...] = ("loading", "saving", "done")
_HEADLINE_METRICS = (
    "loss",
    "grad_norm",
    "learning_rate",
    "kl",
    "entropy",
    "mean_token_accuracy",
    "alpha",
    "transitions_per_second",
    "reward_std",
    "frac_reward_zero_std",
    "completions/mean_length",
    "completions/clipped_ratio",
    "clip_ratio/region_mean",
    "sampling/sampling_logp_difference/mean",
)


def _is_headline(name: str) -> bool:
    if name.startswith("sources/"):
        return len(name) <= 256 and name.split("/")[2:] == ["reward"]
    is_reward = name.startswith("rewards/") and name.endswith("/mean")
    return len(name) <= 256 and (name in _HEADLINE_METRICS or is_reward or name.startswith("grading/"))


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 3)


class Reporter:
    """Training writes from its own thread; other threads read whole, immutable documents."""

    def __init__(
        self,
        attempt: int,
        rank: int = 0,
        clock: Callable[[], float] = time.monotonic,
        *,
        stall_seconds: float = math.inf,
    ) -> None:
        self._attempt, self._rank, self._clock = attempt, rank, clock
        self.timekeeper = Timekeeper(stall_seconds, clock)
        self._slow_rank: SlowRank | None = None
        self._progress = Progress()
        self._saved_step = 0
        self._exports: list[int] = []
        self._exported: list[Series] = []
        self._findings: list[Finding] = []
        self._worked_at = self._lap_at = clock()
        self._parts_worked_at: dict[Part, float] = dict.fromkeys(("sampler", "rewards"), self._worked_at)
        self._waits: dict[Awaited | None, str | None] = dict.fromkeys(("Samplers", "Grader", None))
        """Why this rank waits, by what it lacks, gravest first."""
        self._storage_wait: str | None = None
        self._had_outage = False
        self._lap: defaultdict[str, float] = defaultdict(float)
        self._peers: dict[int, tuple[float, Pulse]] = {}
        self._pace: deque[tuple[float, float]] = deque(maxlen=_PACE_STEPS + 1)
        """The time of each recent step, with the tokens generated until then."""
        self._rewards: deque[float] = deque(maxlen=2 * _REWARDS_AVERAGED)

    def pulse(self) -> Pulse:
        awaited = _AWAITED.get(self._progress.activity, ())
        worked_at = max([self._worked_at, *(self._parts_worked_at[part] for part in awaited)])
        idle = round(self._clock() - worked_at, 1)
        waits = ((lacked, reason) for lacked, reason in self._waits.items() if reason and awaited)
        lacked, reason = next(waits, (None, None))
        if self._storage_wait and self._progress.activity in _NEED_STORAGE:
            lacked, reason = "Storage", self._storage_wait
        return Pulse(
            attempt=self._attempt,
            rank=self._rank,
            activity=self._progress.activity,
            idle_seconds=max(idle, 0),
            waiting=reason,
            waiting_for=lacked,
        )

    def hear(self, pulse: Pulse) -> None:
        if pulse.attempt == self._attempt:
            self._peers = self._peers | {pulse.rank: (self._clock(), pulse)}
            if pulse.waiting_for in ("Samplers", "Grader"):
                self._had_outage = True

    def _heard(self) -> list[tuple[float, Pulse]]:
        """Each rank's newest pulse, with its age."""
        now = self._clock()
        return [(0.0, self.pulse()), *((now - then, pulse) for then, pulse in self._peers.values())]

    def book_time(self) -> None:
        """Books the time since the last call as what the run is doing now. Any thread may call it."""
        heard = self._heard()
        self.timekeeper.book(
            part_of(self._progress.activity),
            idle_seconds=min(age + pulse.idle_seconds for age, pulse in heard),
            is_outage=any(pulse.waiting_for and age < _FRESH_SECONDS for age, pulse in heard),
        )

    def keep_time(self) -> None:
        """Brings the timesheet in the run's folder up to date, on the rank that has one."""
        self.book_time()
        self.timekeeper.hand_in()

    def report(self) -> ProgressReport:
        """Covers every rank that has been heard from: one that works keeps the whole run alive."""
        self.book_time()
        heard = self._heard()
        held_up = next((p for age, p in heard if p.waiting and age < _FRESH_SECONDS), None)
        waiting = {"waiting": held_up.waiting, "waiting_for": held_up.waiting_for} if held_up else {}
        silent = [pulse.rank for age, pulse in heard if age >= _FRESH_SECONDS / 10]
        return ProgressReport(
            attempt=self._attempt,
            idle_seconds=round(min(age + pulse.idle_seconds for age, pulse in heard), 1),
            silent_ranks=sorted(silent)[:16],
            progress=self._progress.model_copy(update=waiting),
            saved_step=self._saved_step,
            exports=self._exports,
            exported=self._exported,
            findings=self._findings,
            slow_rank=self._slow_rank,
            timesheet=self.timekeeper.sheet(),
        )

    def beat(self) -> None:
        """Notes that the main thread's work has moved."""
        self._worked_at = self._clock()

    def heartbeat(self, part: Part) -> Callable[[], None]:
        """What a part calls whenever its work moves, from any thread."""
        return partial(self._beat_of, part)

    def _beat_of(self, part: Part) -> None:
        self._parts_worked_at[part] = self._clock()

    def _update(self, **fields: Any) -> None:
        self._progress = self._progress.model_copy(update=fields)

    def now(self, activity: Activity) -> None:
        self.book_time()
        self.beat()
        self._lap[self._progress.activity] += self._worked_at - self._lap_at
        self._lap_at = self._worked_at
        self._update(activity=activity)

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        before = self._progress.activity
        self.now(activity)
        yield
        self.now(before)

    def take_times(self) -> dict[str, float]:
        """The seconds of each activity since the last call, as metrics."""
        self.now(self._progress.activity)
        lap, self._lap = self._lap, defaultdict(float)
        return {f"time/{activity}": round(seconds, 3) for activity, seconds in lap.items()}

    def take_outage(self) -> dict[str, float]:
        """A metric, if any rank has lacked its grader or its servers since the last call."""
        had_outage, self._had_outage = (
            self._had_outage,
            bool(self._waits["Samplers"] or self._waits["Grader"]),
        )
        return {OUTAGE: 1} if had_outage else {}

    def count_times(self, row: Mapping[str, Any]) -> None:
        """Adds the times of a step that stands, be it of this attempt or an earlier one."""
        totals = dict(self._progress.seconds)
        for activity, seconds in activity_seconds(row).items():
            totals[activity] = round(totals.get(activity, 0) + seconds, 3)
        self._update(seconds=totals)

    def count_reward(self, row: Mapping[str, Any]) -> None:
        """Adds the reward of a step that stands, if the step has sampled a batch."""
        if is_finite(row.get("reward")):
            self._rewards.append(row["reward"])
            recent = list(self._rewards)[-max(len(self._rewards) // 2, 2) :]
            self._update(mean_reward=float(f"{sum(recent) / len(recent):.6g}"))

    def waited(self, recent: Span | None) -> None:
        if recent:
            self._update(
                trainer_wait_share=_rounded(recent.trainer_share),
                sampler_wait_share=_rounded(recent.sampler_share),
                staleness=_rounded(recent.staleness),
                mean_staleness=_rounded(recent.mean_staleness),
            )

    def waiting(self, reason: str | None, lacks: Awaited | None = None) -> None:
        """Notes why the step waits, or with None that it no longer does. Any thread may call it.

        A wait is an outage if it `lacks` something. Without, it may be only that users' code is slow.
        """
        self._waits[lacks] = reason and redacted(reason)[:MAX_MESSAGE_CHARS]
        if reason and lacks:
            self._had_outage = True
        self._beat_of("sampler" if lacks == "Samplers" else "rewards")

    def waiting_for_storage(self, reason: str | None) -> None:
        """Notes why object storage is down, or with None that it no longer is. Any thread may call it."""
        self._storage_wait = reason and redacted(reason)[:MAX_MESSAGE_CHARS]
        if self._progress.activity in _NEED_STORAGE:
            self.beat()

    def pinned(self, revision: str | None) -> None:
        """`revision` is that of the starting model, which has no commit if it is local."""
        self._update(base_commit=revision if is_commit(revision) else None)

    def loaded(self, prompts: int, dropped: int) -> None:
        self._update(prompts=prompts, dropped_prompts=dropped)

    def saved(self, present: Sequence[int], ever: Sequence[int], *, checkpoint_step: int = 0) -> None:
        """`present` and `ever` are the steps of exports."""
        self._saved_step = checkpoint_step
        self.timekeeper.saved(checkpoint_step)
        self._exports, self._exported = list(present[-MAX_EXPORTS:]), pack(ever)

    def diagnosed(self, findings: Sequence[Finding]) -> None:
        self._findings = list(findings)

    def compared(self, slow_rank: SlowRank | None) -> None:
        self._slow_rank = slow_rank

    def started(self, step: int, total_steps: int) -> None:
        self._pace.clear()
        self._pace.append((self._clock(), 0))
        self._update(step=step, total_steps=total_steps)

    def stepped(self, step: int, logs: Mapping[str, Any], *, generated_tokens: float = 0) -> None:
        self._pace.append((self._clock(), self._pace[-1][1] + generated_tokens))
        seconds, tokens = (last - first for first, last in zip(self._pace[0], self._pace[-1], strict=True))
        pace = seconds / (len(self._pace) - 1)
        # A step that reuses completions logs no reward, so the last one stands. A value that is no longer
        # finite goes, since the old one would hide it.
        merged = {**self._progress.metrics, **{name: logs[name] for name in logs if _is_headline(name)}}
        metrics = [(name, float(f"{value:.6g}")) for name, value in merged.items() if is_finite(value)]
        # What does not fit is cut from the end, and a mixture can have many rewards.
        metrics.sort(key=lambda metric: not metric[0].startswith("sources/"))
        reward = logs.get("reward", self._progress.reward)
        self._update(
            step=step,
            reward=float(f"{reward:.6g}") if is_finite(reward) else None,
            eta_seconds=round(pace * max((self._progress.total_steps or 0) - step, 0)),
            tokens_per_second=round(tokens / seconds, 1) if seconds else None,
            metrics=dict(metrics[:MAX_METRICS]),
        )
