"""One pass over one run's session pods: tell each router of its pods, and carry out its orders."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from pydantic import ValidationError

from grpo_api.run import Run
from grpo_api.session_pods import MAX_DOCUMENT_BYTES, ORDERS_PATH, PodOrder, PodOrders, PodReport, PodState
from grpo_api.validation import InvalidRun, parse_run
from grpo_operator import polling
from grpo_operator.cluster import Cluster, Key, Rejected
from grpo_operator.resources import sandbox, session_pods
from grpo_operator.session_pods.plan import order_of, plan_pods, router_of
from grpo_operator.session_pods.states import of_refusal, state_of, told
from grpo_operator.settings import Settings
from grpo_operator.views import Pod

logger = logging.getLogger(__name__)

_PASS_SECONDS = 0.5
_REFUSAL_SECONDS = 2
_UNSEEN_SECONDS = 60
# So many writes in one pass. The rest wait for the next, and routers hear from the operator in between.
_WRITES = 32
_TURNED_OFF = "The cluster's admin allows no session pods: the chart's maxSessionPods is 0."


@dataclass
class _Memory:
    """What the cache does not show of a run. Losing it costs a repeated request, which does no harm."""

    run: Run | None = None
    unseen: dict[str, float] = field(default_factory=dict)
    """By order: when its pod was made."""
    unmade: dict[str, dict[str, PodState]] = field(default_factory=dict)
    """By router and order: why there is no pod."""
    refusal: tuple[PodState, float] | None = None
    """The API server's last one, and until when it is not asked again."""


@dataclass(frozen=True)
class SessionPodReconciler:
    cluster: Cluster
    settings: Settings
    http: aiohttp.ClientSession
    _memories: dict[Key, _Memory] = field(default_factory=dict)

    async def reconcile(self, key: Key) -> float | None:
        routers = {
            pod.uid: pod
            for pod in await self.cluster.pods(key, "sandbox")
            if sandbox.POD_PORT_NAME in pod.ports
        }
        pods = await self.cluster.pods(key, "session")
        if not (routers or pods):
            self._memories.pop(key, None)
            return None
        memory = self._memories.setdefault(key, _Memory())
        answers = await asyncio.gather(*(self._ask(router, pods, memory) for router in routers.values()))
        orders = dict(zip(routers, answers, strict=True))
        seen, now = set(map(order_of, pods)), time.monotonic()
        memory.unseen = {
            order: at
            for order, at in memory.unseen.items()
            if order not in seen and now - at < _UNSEEN_SECONDS
        }
        run = await self._run(key, memory)
        own = session_pods.sandbox_of(run) if run else None
        bound = session_pods.bound(own.pods, self.settings) if own and own.pods else 0
        planned = plan_pods(orders, pods, memory.unseen, bound)
        await asyncio.gather(*map(self.cluster.delete, planned.delete[:_WRITES]))
        memory.unmade = {uid: {} for uid in routers}
        full = told("Blocked", f"The run has all the {bound} pods that it may have.")
        for uid, order in planned.over_bound:
            memory.unmade[uid][order.id] = (
                full if self.settings.max_session_pods else told("Refused", _TURNED_OFF)
            )
        if run:
            making = planned.create[:_WRITES]
            await asyncio.gather(*(self._create(run, routers[uid], order, memory) for uid, order in making))
        return _PASS_SECONDS

    async def _run(self, key: Key, memory: _Memory) -> Run | None:
        raw = await self.cluster.get_run(key, fresh=False)
        if raw is None or raw["metadata"].get("deletionTimestamp"):
            return None
        known = memory.run and (memory.run.metadata.uid, memory.run.metadata.generation)
        if known != (raw["metadata"]["uid"], raw["metadata"]["generation"]):
            # Training goes on under a spec that has become invalid, and so do its sessions.
            with suppress(InvalidRun):
                memory.run = parse_run(raw, key.name)
        return memory.run

    async def _ask(self, router: Pod, pods: list[Pod], memory: _Memory) -> list[PodOrder] | None:
        uid = router.uid
        if router.is_over:  # an evicted router stays listed, and so would its pods
            return []
        if (url := polling.address(router, sandbox.CONTAINER, sandbox.PORT_NAME, ORDERS_PATH)) is None:
            return None
        states = {order_of(pod): state_of(pod) for pod in pods if router_of(pod) == uid}
        report = PodReport(pods=memory.unmade.get(uid, {}) | states).to_json()
        try:
            options = {"json": report, "headers": {"Authorization": f"Bearer {uid}"}}
            body = await polling.fetch(self.http, "POST", url, MAX_DOCUMENT_BYTES, **options)
            return PodOrders.model_validate_json(body).orders
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            logger.debug("No orders from %s: %s", router.name, type(error).__name__)
            return None

    async def _create(self, run: Run, router: Pod, order: PodOrder, memory: _Memory) -> None:
        if memory.refusal is None or memory.refusal[1] < time.monotonic():
            try:
                await self.cluster.create(session_pods.pod(run, router, order, self.settings))
            except Rejected as error:
                logger.warning("%s", error)
                memory.refusal = (of_refusal(str(error)), time.monotonic() + _REFUSAL_SECONDS)
            else:
                memory.unseen[order.id] = time.monotonic()
                return
        memory.unmade[router.uid][order.id] = memory.refusal[0]
