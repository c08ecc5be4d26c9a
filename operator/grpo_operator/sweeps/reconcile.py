"""One pass over one sweep: observe, plan, apply, and write the status once if it changed."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial

from grpo_api.base import Json
from grpo_api.sweep import GRPOSweep, SweepStatus
from grpo_api.validation import InvalidRun, parse
from grpo_api.variants import Member, members_of
from grpo_operator import parsing
from grpo_operator.cluster import RECHECK_SECONDS, REJECTED_RETRY_SECONDS, Key, Rejected, SweepCluster
from grpo_operator.status import Event, refused
from grpo_operator.sweeps.plan import SweepPlan, plan

logger = logging.getLogger(__name__)

_NOW = partial(datetime.now, UTC)
_TOLD = ("Pending", "Succeeded", "Failed", "Halted", "Deleted")


def _phases(status: SweepStatus) -> dict[str, str]:
    return {entry.run: entry.phase for entry in status.leaderboard}


def _events(old: SweepStatus, new: SweepStatus) -> Iterator[Event]:
    before = _phases(old)
    for entry in new.leaderboard:
        if entry.phase in _TOLD and entry.phase != before.get(entry.run):
            what = "Started" if entry.phase == "Pending" else entry.phase
            message = f"{entry.run} ({entry.changes}): {what.lower()}" + f", {entry.reason}" * (
                what == "Failed"
            )
            yield Event(what == "Failed", f"Run{what}", message + ".")
    last, running = old.condition("Running"), new.condition("Running")
    if running and running.reason not in ("Sweeping", last and last.reason):
        yield Event(running.reason not in ("Complete", "Suspended"), running.reason, running.message)


@dataclass(frozen=True)
class SweepReconciler:
    cluster: SweepCluster
    clock: Callable[[], datetime] = _NOW
    _members: dict[Key, tuple[tuple[str, int], list[Member]]] = field(default_factory=dict)
    """Every step of a run brings a pass, and checking hundreds of specs at each would hold up the others."""

    async def reconcile(self, key: Key) -> float | None:
        for fresh in (False, True):
            raw = await self.cluster.get_run(key, fresh=fresh) or {}
            if not raw:
                self._members.pop(key, None)
                return None
            old = SweepStatus.model_validate(raw.get("status") or {})
            try:
                sweep = parse(GRPOSweep, raw, key.name)
                members = self._members_of(key, sweep)
            except InvalidRun as error:
                await self._write(
                    raw, old, refused(old, str(error), raw["metadata"]["generation"], self.clock())
                )
                return None
            runs = await self.cluster.runs_of(sweep, fresh=fresh)
            planned = plan(sweep, members, runs, now=self.clock())
            # A late cache does no harm to a pass that only passes figures on.
            if not (planned.create or planned.patch) and _phases(planned.status) == _phases(old):
                break
        if rejection := await self._carry_out(planned):
            logger.warning("%s", rejection)
            planned = plan(sweep, members, runs, now=self.clock(), rejection=rejection)
        if not planned.status.is_final:
            self._members[key] = ((sweep.metadata.uid, sweep.metadata.generation), members)
        else:
            self._members.pop(key, None)
        await self._write(raw, old, planned.status)
        return REJECTED_RETRY_SECONDS if rejection else RECHECK_SECONDS if fresh else None

    def _members_of(self, key: Key, sweep: GRPOSweep) -> list[Member]:
        version, members = self._members.get(key, (None, []))
        is_current = version == (sweep.metadata.uid, sweep.metadata.generation)
        return members if is_current else members_of(sweep, key.name)

    async def _carry_out(self, planned: SweepPlan) -> str | None:
        try:
            for run, changes in planned.patch:
                await self.cluster.patch(parsing.view(run), changes)
            for run in planned.create:
                if not await self.cluster.create(run):
                    name = run["metadata"]["name"]
                    return f"A GRPORun named {name} exists, and is not this sweep's. Delete it to go on."
        except Rejected as error:
            return str(error)
        return None

    async def _write(self, raw: Json, old: SweepStatus, new: SweepStatus) -> None:
        if new != old and not raw["metadata"].get("deletionTimestamp"):
            await self.cluster.write_status(raw, new)
            for event in _events(old, new):
                await self.cluster.record(raw, event)
