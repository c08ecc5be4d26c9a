"""Decides, from a sweep and its runs, which to make, which to suspend, and what the status is."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_api.comparison import INHERITED
from grpo_api.retired_args import MADE_BY_A_SWEEP, retired_in
from grpo_api.status import Status
from grpo_api.sweep import Entry, GRPOSweep, SweepDisplay, SweepStatus
from grpo_api.variants import Member
from grpo_operator import naming
from grpo_operator.causes import Cause
from grpo_operator.status import changed, with_condition
from grpo_operator.sweeps import leaderboard

# Written in one patch with `suspend`, so the sweep always knows which suspensions are its own.
HALTED = f"{GROUP}/halted"
PAUSED = f"{GROUP}/paused"
_OVER = ("Succeeded", "Failed", "Halted", "Deleted")


@dataclass
class SweepPlan:
    status: SweepStatus
    create: list[Json] = field(default_factory=list)
    patch: list[tuple[Json, Json]] = field(default_factory=list)
    """Runs, each with a merge patch."""


def run_object(sweep: GRPOSweep, member: Member) -> Json:
    own = sweep.spec.template.metadata
    ours = {naming.SWEEP_LABEL: sweep.metadata.name, naming.SWEEP_UID_LABEL: sweep.metadata.uid}
    labels = ((own and own.labels) or {}) | ours
    run = naming.child(
        sweep, "GRPORun", member.run.metadata.name, labels, {"spec": member.run.spec.to_json()}
    )
    if retired_in(member.run.spec):
        run["metadata"]["generateName"] = MADE_BY_A_SWEEP
    return run


def _unranked(member: Member, run: Json | None) -> str | None:
    """A run that an earlier release made may lack the settings that the runs of a sweep now share."""
    if member.unranked or run is None:
        return member.unranked
    wanted = (benchmark.to_json() for benchmark in member.run.spec.benchmarks)
    pairs = zip(wanted, run["spec"].get("benchmarks", ()), strict=False)
    lacking = sorted(
        {field for fields, has in pairs for field in fields if field not in has} & set(INHERITED)
    )
    return f"the benchmark's {', '.join(lacking)} differs" if lacking else None


def _entry(sweep: GRPOSweep, known: Entry, run: Json | None) -> Entry:
    if run is None:
        is_as_it_was = known.phase in ("Waiting", *_OVER)
        return known if is_as_it_was else known.model_copy(update={"phase": "Deleted", "reason": None})
    status = Status.model_validate(run.get("status") or {})
    entry = leaderboard.updated(known, status, sweep.spec.template.spec.best_by, sweep.spec.halving)
    is_halted = naming.annotation_of(run, HALTED) and not naming.annotation_of(run, PAUSED)
    if is_halted and run["spec"].get("suspend") and status.phase == "Suspended":
        return entry.model_copy(update={"phase": "Halted"})
    return entry


def _suspension(sweep: GRPOSweep, entry: Entry, entries: Sequence[Entry], run: Json) -> Json | None:
    def patch(annotation: str, *, suspend: bool) -> Json:
        return {
            "metadata": {"annotations": {annotation: "true" if suspend else None}},
            "spec": {"suspend": suspend},
        }

    spec = sweep.spec
    if not spec.suspend and naming.annotation_of(run, PAUSED):
        return patch(PAUSED, suspend=False)
    # Halted as its training ended. Its last benchmarks would wait for ever, and keep its place.
    is_caught = (
        entry.phase == "Finishing" and naming.annotation_of(run, HALTED) and run["spec"].get("suspend")
    )
    if is_caught and not spec.suspend:
        return patch(PAUSED, suspend=False)
    if run["spec"].get("suspend") or entry.phase in _OVER:
        return None
    if spec.suspend:
        return patch(PAUSED, suspend=True)
    # Once only: whoever resumes a halted run wants it to go on.
    may_halt = entry.phase != "Finishing" and not naming.annotation_of(run, HALTED)
    if spec.halving and may_halt and leaderboard.is_clearly_behind(entry, entries, spec.halving):
        return patch(HALTED, suspend=True)
    return None


def plan(
    sweep: GRPOSweep,
    members: Sequence[Member],
    runs: Sequence[Json],
    *,
    now: datetime,
    rejection: str | None = None,
) -> SweepPlan:
    """`runs` are those of the sweep's that exist. `rejection` says why one has just been refused."""
    stored = sweep.status or SweepStatus()
    if sweep.metadata.deletion_timestamp:
        return SweepPlan(stored)
    known, by_name = {e.run: e for e in stored.leaderboard}, {run["metadata"]["name"]: run for run in runs}
    entries = []
    for member in members:
        name = member.run.metadata.name
        last = known.get(name) or Entry(run=name, changes="")
        run = by_name.get(name)
        unranked = _unranked(member, run) or last.unranked
        entries.append(
            _entry(sweep, last.model_copy(update={"changes": member.changes, "unranked": unranked}), run)
        )
    planned = SweepPlan(_status(sweep, entries, rejection, now.replace(microsecond=0)))
    if stored.is_final:
        return planned
    for entry in entries:
        if (run := by_name.get(entry.run)) and (patch := _suspension(sweep, entry, entries, run)):
            planned.patch.append((run, patch))
    free = sweep.spec.max_concurrent - sum(entry.phase not in ("Waiting", *_OVER) for entry in entries)
    waiting = [member for member, entry in zip(members, entries, strict=True) if entry.phase == "Waiting"]
    planned.create = [
        run_object(sweep, member) for member in waiting[: 0 if sweep.spec.suspend else max(free, 0)]
    ]
    return planned


def _status(sweep: GRPOSweep, entries: Sequence[Entry], rejection: str | None, now: datetime) -> SweepStatus:
    status, benchmark = sweep.status or SweepStatus(), sweep.spec.template.spec.best_by
    board, phases = leaderboard.ranked(entries, benchmark), Counter[str](entry.phase for entry in entries)
    lead, done = leaderboard.figure(board[0], benchmark), sum(phases[phase] for phase in _OVER)
    if status.is_final and lead is None:  # one that an earlier release ranked keeps its order
        return changed(status, observed_generation=sweep.metadata.generation)
    status = changed(
        status,
        observed_generation=sweep.metadata.generation,
        ranked_by=benchmark or "reward",
        leaderboard=board,
        display=SweepDisplay(
            done=f"{done}/{len(entries)}", best=None if lead is None else f"{board[0].run} ({lead:.3f})"
        ),
        start_time=status.start_time or (now if phases["Waiting"] < len(entries) else None),
    )
    if status.is_final:
        return status
    tally = ", ".join(f"{count} {phase.lower()}" for phase, count in sorted(phases.items()))
    if done == len(entries):
        has_result = phases["Succeeded"] > 0
        phase = "Succeeded" if has_result else "Failed"
        cause = Cause("Complete" if has_result else "NoRunSucceeded", f"Every run has ended: {tally}.")
        status = with_condition(
            changed(status, completion_time=now), phase, True, cause, sweep.metadata.generation, now
        )
    elif sweep.spec.suspend:
        phase, cause = "Suspended", Cause("Suspended", "Set spec.suspend to false to go on.")
    else:
        phase = "Running" if status.start_time else "Pending"
        cause = Cause("Rejected", rejection) if rejection else Cause("Sweeping", f"Runs: {tally}.")
    return with_condition(
        changed(status, phase=phase), "Running", phase == "Running", cause, sweep.metadata.generation, now
    )
