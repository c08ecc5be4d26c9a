"""One pass over one run: observe, plan, apply, and write the status once if it changed."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

import aiohttp

from grpo_api.base import Json
from grpo_api.formats import NewerFormat
from grpo_api.reports import ProgressReport
from grpo_api.run import Run
from grpo_api.status import Status
from grpo_api.validation import InvalidRun
from grpo_operator import attempts
from grpo_operator.backends import WORKLOADS
from grpo_operator.causes import Cause
from grpo_operator.cluster import (
    FRESH_PASSES_AT_ONCE,
    RECHECK_SECONDS,
    REJECTED_RETRY_SECONDS,
    Cluster,
    Key,
    NeedsFreshView,
    Rejected,
)
from grpo_operator.draft import Plan
from grpo_operator.plan import plan
from grpo_operator.polling import fetch_report
from grpo_operator.redacted_status import redacted_status
from grpo_operator.settings import Settings
from grpo_operator.status import changed, events, refused
from grpo_operator.stored_runs import parse_stored

logger = logging.getLogger(__name__)

_PASSES_AT_ONCE = 32
POLLS_AT_ONCE = 512
_NOW = partial(datetime.now, UTC)


def _said(status: Status) -> list[tuple[str, str, str, str]]:
    return [(each.type, each.status, each.reason, each.message) for each in status.conditions]


def _is_harmless(old: Status, planned: Plan) -> bool:
    """Whether a plan does no harm even if it was made from a late cache, whose next news brings another."""
    new = planned.status
    if not planned.touches_children:
        passed_on = ("progress", "display", "checkpoints", "exported", "findings", "gpu_usage", "goodput")
        kept = {name: getattr(old, name) for name in (*passed_on, "observed_generation")}
        if _said(new) == _said(old):  # as after an edit that asks for nothing
            kept["conditions"] = old.conditions
        if old.phase == new.phase == "Running" and old.attempt and new.attempt:
            kept["attempt"] = old.attempt if old.attempt.number == new.attempt.number else new.attempt
        if new == old or (old.phase == "Running" and changed(new, **kept) == old):
            return True
    # What starts no pod may be made again or too late: its name refuses it, or the next pass deletes it.
    has_ended = new.last_interruption or new.start_time or new.training_end_time
    is_retried = new.preflight and new.preflight.tries
    starts_pods = planned.jobs or any(obj["kind"] in WORKLOADS for obj in planned.create)
    return not (has_ended or is_retried or starts_pods or planned.delete or planned.kill or planned.tokens)


async def _refusal(work: Awaitable[None]) -> Cause | None:
    try:
        await work
    except Rejected as error:
        logger.warning("%s", error)
        return Cause(error.reason, str(error))
    return None


@dataclass(frozen=True)
class Reconciler:
    cluster: Cluster
    settings: Settings
    http: aiohttp.ClientSession
    clock: Callable[[], datetime] = _NOW
    _passes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(_PASSES_AT_ONCE))
    _fresh_passes: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(FRESH_PASSES_AT_ONCE))
    _polls: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(POLLS_AT_ONCE))
    _polled: set[Key] = field(default_factory=set)

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the next pass is due, if one is even when nothing changes."""
        report, newer = None, None
        try:
            report = await self._poll(key)  # a slow pod must hold none of the places that other runs wait for
        except NewerFormat as error:
            newer = str(error)
        with suppress(NeedsFreshView):
            async with self._passes:
                return await self._pass(key, report, newer, fresh=False)
        async with self._fresh_passes:
            return await self._pass(key, report, newer, fresh=True)

    async def _pass(
        self, key: Key, report: ProgressReport | None, newer: str | None, *, fresh: bool
    ) -> float | None:
        raw = await self.cluster.get_run(key, fresh=fresh)
        if not raw:
            return None
        try:
            run = parse_stored(raw)
        except InvalidRun as error:
            await self._refuse(raw, error)
            return None
        observed = await self.cluster.observe(run, fresh=fresh)
        observed = replace(observed, report=report, newer_report=newer, polled_runs=len(self._polled))
        planned = plan(run, observed, self.settings, now=self.clock())
        if not (fresh or _is_harmless(run.status or Status(), planned)):
            raise NeedsFreshView
        rejection = await _refusal(self._carry_out(run, planned))
        refused_jobs = {
            objects[-1]["metadata"]["name"]: refusal
            for objects in planned.jobs
            if (refusal := await _refusal(self._create(objects)))
        }
        recheck = RECHECK_SECONDS if fresh or planned.touches_children else None
        if rejection or refused_jobs:
            observed = replace(observed, rejection=rejection, refused_jobs=refused_jobs)
            planned = plan(run, observed, self.settings, now=self.clock())
            recheck = REJECTED_RETRY_SECONDS
        await self._write(raw, run.status, planned.status)
        return min(filter(None, (planned.wake_after_seconds, recheck)), default=None)

    async def _poll(self, key: Key) -> ProgressReport | None:
        pod = attempts.newest_leader(await self.cluster.pods(key, "trainer"))
        if pod is None:
            self._polled.discard(key)
            return None
        self._polled.add(key)
        async with self._polls:
            return await fetch_report(self.http, pod)

    async def _carry_out(self, run: Run, planned: Plan) -> None:
        outdated = []
        for token in planned.tokens:
            if await self.cluster.create(token.secret(run, secrets.token_urlsafe(32))):
                outdated += token.holders
        # Pods first: if their workload's deletion starts their full grace period, the kubelet keeps to it.
        for pod, grace_seconds in planned.kill:
            await self.cluster.delete(pod, grace_seconds)
        for obj in (*planned.delete, *outdated):
            await self.cluster.delete(obj)
        for wanted in planned.apply:
            await self.cluster.apply(wanted)
        await self._create(planned.create)

    async def _create(self, objects: list[Json]) -> None:
        for obj in objects:
            await self.cluster.create(obj)

    async def _write(self, raw: Json, old: Status | None, new: Status) -> None:
        new = redacted_status(new, raw["spec"])
        if new == old or raw["metadata"].get("deletionTimestamp"):
            return
        await self.cluster.write_status(raw, new)
        for event in events(old or Status(), new):
            await self.cluster.record(raw, event)

    async def _refuse(self, raw: Json, error: InvalidRun) -> None:
        """For the few mistakes that a schema cannot see. Children that exist are left as they are."""
        old = Status.model_validate(raw["status"]) if raw.get("status") else None
        if old and old.is_final:
            return
        status = refused(old or Status(), str(error), raw["metadata"]["generation"], self.clock())
        await self._write(raw, old, status)
