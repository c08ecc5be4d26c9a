"""What a sweep knows of each run, their order, and which of them are clearly behind."""

import math
from collections.abc import Sequence

from grpo_api.status import Status
from grpo_api.sweep import MAX_RUNGS, Entry, Halving, Rung


def _rungs(known: list[Rung], status: Status, benchmark: str | None, halving: Halving) -> list[Rung]:
    """Kept in the sweep's status, since a run's own lists only its newest checkpoints."""
    rungs = list(known)
    for checkpoint in status.checkpoints:
        result = checkpoint.result(benchmark)
        while len(rungs) < MAX_RUNGS and checkpoint.step >= halving.step_of(len(rungs)):
            if result is None:  # its Job is slower than a later one's
                return rungs
            if result.score is None:
                break
            rungs.append(Rung(step=checkpoint.step, score=result.score, stderr=result.stderr or 0.0))
    return rungs


def updated(entry: Entry, status: Status, benchmark: str | None, halving: Halving | None) -> Entry:
    best, running = status.winner if benchmark else None, status.condition("Running")
    checkpoint = status.checkpoint(best.step) if best else None
    result = checkpoint.result(benchmark) if checkpoint else None
    return Entry(
        run=entry.run,
        changes=entry.changes,
        phase=status.phase,
        reason=running.reason if running and status.phase in ("Pending", "Restarting", "Failed") else None,
        step=status.progress.step if status.progress else None,
        score=best.score if best else None,
        stderr=result.stderr if result else None,
        problem_count=result.problem_count if result else None,
        best_step=best.step if best else None,
        revision=checkpoint.revision if checkpoint else None,
        reward=status.progress.reward if status.progress else None,
        mean_reward=status.progress.mean_reward if status.progress else None,
        unranked=entry.unranked,
        rungs=_rungs(entry.rungs, status, benchmark, halving) if halving else [],
    )


def figure(entry: Entry, benchmark: str | None) -> float | None:
    """A failed run's checkpoints are still models, but its last rewards say nothing."""
    if entry.unranked:
        return None
    if benchmark:
        return entry.score
    return None if entry.phase == "Failed" else entry.mean_reward


def ranked(entries: Sequence[Entry], benchmark: str | None) -> list[Entry]:
    return sorted(entries, key=lambda e: math.inf if (value := figure(e, benchmark)) is None else -value)


def is_clearly_behind(entry: Entry, entries: Sequence[Entry], halving: Halving) -> bool:
    """At its newest rung, among the runs that have reached it. So no run waits for another."""
    if not entry.rungs or entry.unranked:
        return False
    rung, own = len(entry.rungs) - 1, entry.rungs[-1]
    rivals = [other for other in entries if other.phase not in ("Failed", "Deleted") and not other.unranked]
    field = [other.rungs[rung] for other in rivals if len(other.rungs) > rung]
    leader = max(field, key=lambda each: each.score)
    is_outside = sum(other.score > own.score for other in field) >= math.ceil(len(field) / halving.factor)
    return is_outside and leader.score - own.score > halving.standard_errors * math.hypot(
        leader.stderr, own.stderr
    )
