"""Wires kopf's watches to the queue. Handlers only note what changed: every decision is in `plan`."""

import asyncio
import math
from collections.abc import Callable, Iterable
from typing import Any

import aiohttp
import kopf

from grpo_api.kinds import RESOURCES, SWEEP
from grpo_api.run import RUNS
from grpo_operator import discovery, metrics, naming
from grpo_operator.cache import Cache, News
from grpo_operator.cleanup.reconcile import CleanupReconciler
from grpo_operator.kinds import KINDS
from grpo_operator.kube import KubeCluster
from grpo_operator.kube_api import connect
from grpo_operator.lease import Lease
from grpo_operator.reconcile import POLLS_AT_ONCE, Reconciler
from grpo_operator.scraping import Exporter
from grpo_operator.session_pods.reconcile import SessionPodReconciler
from grpo_operator.settings import Settings
from grpo_operator.sweeps.reconcile import SweepReconciler
from grpo_operator.work_queue import WorkQueue

# Most of them wait for a pod or for their turn; the reconciler bounds both.
_WORKERS = 2048
_SESSION_WORKERS = 64
_CLEANUP_WORKERS = 4
_RESYNC_SECONDS = 300
_METRICS_PORT = 8080
_HEALTH_ENDPOINT = "http://0.0.0.0:8081/healthz"


def _kopf_settings(children: Iterable[str]) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to watch every CRD and namespace.
    settings.scanning.disabled = True
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 30
    # Otherwise a whole list is in memory at once, and each object's worker holds it for seconds more.
    settings.watching.chunk_size = 250
    settings.queueing.idle_timeout = 0.1
    settings.networking.request_timeout = 60
    for kind in children:
        settings.watching.label_selectors[KINDS[kind].api_version, KINDS[kind].plural] = naming.UID_LABEL
    return settings


def _registry(kinds: Iterable[str], cache: Cache, tell: Callable[[News], None]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        tell(cache.note(dict(event["object"]), is_deleted=event["type"] == "DELETED"))

    async def log_in(**kwargs: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)

    kopf.on.login(registry=registry)(log_in)
    for kind in kinds:
        kopf.on.event(KINDS[kind].api_version, KINDS[kind].plural, id=kind, registry=registry)(on_event)
    return registry


class _Queues:
    def __init__(
        self, cluster: KubeCluster, cache: Cache, settings: Settings, http: aiohttp.ClientSession
    ) -> None:
        runs, sweeps = Reconciler(cluster, settings, http), SweepReconciler(cluster)
        self._cache = cache
        self._runs = WorkQueue(lambda key: (sweeps if key.kind == SWEEP else runs).reconcile(key))
        self._sessions = WorkQueue(SessionPodReconciler(cluster, settings, http).reconcile, is_measured=False)
        self._cleanups = WorkQueue(CleanupReconciler(cluster).reconcile, is_measured=False)

    def tell(self, news: News) -> None:
        for key in news.keys:
            # Session pods come and go by the hundred, and their own passes repeat by the clock.
            if news.about.component != "session":
                self._runs.add(key)
            if news.about.kind in RUNS or news.about.component == "sandbox":
                self._sessions.add(key)
            if self._cache.cleanup_jobs(key):
                self._cleanups.add(key)

    async def lead(self, exporter: Exporter) -> None:
        exporter.runs = self._cache.runs  # only the leader exports them, so that no series is there twice
        metrics.LEADER.set(1)
        metrics.PENDING.set_function(self._runs.length)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._runs.run(_WORKERS))
                group.create_task(self._sessions.run(_SESSION_WORKERS))
                group.create_task(self._cleanups.run(_CLEANUP_WORKERS))
        finally:
            exporter.runs = dict
            metrics.LEADER.set(0)
            metrics.PENDING.set_function(lambda: 0)


async def operate(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT, or until the cluster gains or loses a back end."""
    # Idle connections to a thousand pods would pass a common limit on open files.
    connector = aiohttp.TCPConnector(limit=POLLS_AT_ONCE, force_close=True)
    exporter = Exporter()
    async with (
        connect() as api,
        aiohttp.ClientSession(connector=connector) as http,
        exporter.serving(_METRICS_PORT),
        asyncio.TaskGroup() as group,
    ):
        backends, cache, stop = await discovery.served_backends(api), Cache(), asyncio.Event()
        lease = Lease(api, *settings.lease) if settings.lease else None
        cluster = KubeCluster(api, cache, backends, lease.seconds_left if lease else lambda: math.inf)
        queues, kinds = _Queues(cluster, cache, settings, http), (*RESOURCES, *cluster.kinds)

        async def follow_backends() -> None:
            await discovery.until_backends_change(api, backends)
            stop.set()  # kopf cannot add a watch without the right to watch every CRD

        async def resync() -> None:
            while True:
                await asyncio.sleep(_RESYNC_SECONDS)
                await discovery.forget_the_gone(api, cache, kinds, settings.namespaces, queues.tell)

        # A replica that waits keeps watching, so it takes over with every run in its cache and its queue.
        work = lease.work_while_held(lambda: queues.lead(exporter)) if lease else queues.lead(exporter)
        tasks = [group.create_task(each) for each in (work, follow_backends(), resync())]
        await kopf.operator(
            registry=_registry(kinds, cache, queues.tell),
            settings=_kopf_settings(cluster.kinds),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
            liveness_endpoint=_HEALTH_ENDPOINT,
            stop_flag=stop,
        )
        for task in tasks:
            task.cancel()
