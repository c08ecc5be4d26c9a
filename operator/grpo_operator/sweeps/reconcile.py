"""One pass over one sweep: observe, plan, apply, and write the status once if it changed."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from grpo_api.base import Json
from grpo_api.sweep import GRPOSweep, SweepStatus
from grpo_api.validation import InvalidRun, parse
from grpo_api.variants import Member, members_of
from grpo_operator import parsing
from grpo_operator.cluster import (
    FRESH_PASSES_AT_ONCE,
    RECHECK_SECONDS,
    REJECTED_RETRY_SECONDS,
    Key,
    NeedsFreshView,
    Rejected,
    SweepCluster,
)
from grpo_operator.status import Event, refused
from grpo_operator.sweeps.plan import SweepPlan, plan

logger = logging.getLogger(__name__)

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
    _fresh_passes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(FRESH_PASSES_AT_ONCE))
    _members: dict[Key, tuple[tuple[str, int], list[Member]]] = field(default_factory=dict)
    """Every step of a run brings a pass, and checking hundreds of specs at each would hold up the others."""

    async def reconcile(self, key: Key) -> float | None:
        with suppress(NeedsFreshView):
            return await self._pass(key, fresh=False)
        async with self._fresh_passes:
            return await self._pass(key, fresh=True)

    async def _pass(self, key: Key, *, fresh: bool) -> float | None:
        raw = await self.cluster.get_run(key, fresh=fresh)
        if not raw:
            self._members.pop(key, None)
            return None
        old, now = SweepStatus.model_validate(raw.get("status") or {}), datetime.now(UTC)
        try:
            sweep = parse(GRPOSweep, raw, key.name)
            members = self._members_of(key, sweep)
        except InvalidRun as error:
            if not old.is_final:
                await self._write(raw, old, refused(old, str(error), raw["metadata"]["generation"], now))
            return None
        runs = await self.cluster.runs_of(sweep, fresh=fresh)
        planned = plan(sweep, members, runs, now=now)
        # A late cache does no harm to a pass that only passes figures on.
        if not fresh and (planned.create or planned.patch or _phases(planned.status) != _phases(old)):
            raise NeedsFreshView
        if rejection := await self._carry_out(planned):
            logger.warning("%s", rejection)
            planned = plan(sweep, members, runs, now=now, rejection=rejection)
        if planned.status.is_final:
            self._members.pop(key, None)
        await self._write(raw, old, planned.status)
        return REJECTED_RETRY_SECONDS if rejection else RECHECK_SECONDS if fresh else None

    def _members_of(self, key: Key, sweep: GRPOSweep) -> list[Member]:
        version = (sweep.metadata.uid, sweep.metadata.generation)
        if key not in self._members or self._members[key][0] != version:
            self._members[key] = (version, members_of(sweep, key.name))
        return self._members[key][1]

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
