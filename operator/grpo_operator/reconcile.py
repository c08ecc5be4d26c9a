"""One pass over one run: observe, plan, apply, and write the status once if it changed."""

import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

import aiohttp

from grpo_api.base import Json
from grpo_api.reports import ProgressReport
from grpo_api.run import Run
from grpo_api.status import Status
from grpo_api.validation import InvalidRun, parse_run
from grpo_operator import attempts
from grpo_operator.cluster import Cluster, Key, Rejected
from grpo_operator.draft import Plan
from grpo_operator.observed import Observed
from grpo_operator.plan import plan
from grpo_operator.pod_state import Cause
from grpo_operator.polling import fetch_report
from grpo_operator.resources import sandbox
from grpo_operator.settings import Settings
from grpo_operator.status import changed, events, with_condition

logger = logging.getLogger(__name__)

_REJECTED_RETRY_SECONDS = 15.0
_NOW = partial(datetime.now, UTC)


def _is_routine(old: Status, planned: Plan) -> bool:
    """Whether a plan is harmless even if it was made from a late cache: it only passes progress on."""
    passed_on = ("progress", "display", "checkpoints", "exported", "findings")
    kept = {name: getattr(old, name) for name in passed_on}
    is_steady = old.phase == "Running" or old.is_settled
    return is_steady and not planned.touches_children and changed(planned.status, **kept) == old


async def _refusal(work: Awaitable[None]) -> str | None:
    try:
        await work
    except Rejected as error:
        logger.warning("%s", error)
        return str(error)
    return None


@dataclass(frozen=True)
class Reconciler:
    cluster: Cluster
    settings: Settings
    http: aiohttp.ClientSession
    clock: Callable[[], datetime] = _NOW

    async def reconcile(self, key: Key) -> float | None:
        """Returns the seconds until the next pass is due, if one is even when nothing changes."""
        report = None
        for fresh in (False, True):
            raw = await self.cluster.get_run(key, fresh=fresh) or {}
            if not raw:
                return None
            try:
                run = parse_run(raw, key.name)
            except InvalidRun as error:
                await self._refuse(raw, error)
                return None
            observed = await self.cluster.observe(run, fresh=fresh)
            report = report if fresh else await self._poll(run, observed)
            observed = replace(observed, report=report)
            planned = plan(run, observed, self.settings, now=self.clock())
            if fresh or _is_routine(run.status or Status(), planned):
                break
        rejection = await _refusal(self._carry_out(run, planned))
        refused_jobs = {
            objects[-1]["metadata"]["name"]: refusal
            for objects in planned.jobs
            if (refusal := await _refusal(self._create(objects)))
        }
        if rejection or refused_jobs:
            observed = replace(observed, rejection=rejection, refused_jobs=refused_jobs)
            planned = plan(run, observed, self.settings, now=self.clock())
            planned.wake_after_seconds = min(planned.wake_after_seconds or 1e9, _REJECTED_RETRY_SECONDS)
        await self._write(raw, run.status, planned.status)
        return planned.wake_after_seconds

    async def _poll(self, run: Run, observed: Observed) -> ProgressReport | None:
        attempt = attempts.newest(run, observed)
        pod = attempt and attempts.leader(attempt, observed)
        return await fetch_report(self.http, pod) if pod else None

    async def _carry_out(self, run: Run, planned: Plan) -> None:
        is_new_token = planned.needs_token and await self.cluster.create(
            sandbox.token_secret(run, secrets.token_urlsafe(32))
        )
        for obj in (*planned.delete, *(planned.token_holders if is_new_token else ())):
            await self.cluster.delete(obj)
        for pod, grace_seconds in planned.kill:
            await self.cluster.delete(pod, grace_seconds)
        for obj in planned.apply:
            await self.cluster.apply(obj)
        await self._create(planned.create)

    async def _create(self, objects: list[Json]) -> None:
        for obj in objects:
            await self.cluster.create(obj)

    async def _write(self, raw: Json, old: Status | None, new: Status) -> None:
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
        generation, now = raw["metadata"]["generation"], self.clock().replace(microsecond=0)
        status = with_condition(
            old or Status(), "Running", False, Cause("InvalidSpec", str(error)), generation, now
        )
        await self._write(raw, old, changed(status, observed_generation=generation))
