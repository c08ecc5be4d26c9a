"""Wires kopf's watches to the queue. Handlers only note what changed: every decision is in `plan`."""

import asyncio
from typing import Any

import aiohttp
import kopf
import prometheus_client

from grpo_api.kinds import RESOURCES, SWEEP
from grpo_api.run import RUNS
from grpo_operator import metrics, naming
from grpo_operator.cleanup.reconcile import CleanupReconciler
from grpo_operator.kinds import KINDS, OBSERVED_KINDS
from grpo_operator.kube import KubeCluster
from grpo_operator.kube_api import connect
from grpo_operator.lease import Lease
from grpo_operator.reconcile import POLLS_AT_ONCE, Reconciler
from grpo_operator.session_pods.reconcile import SessionPodReconciler
from grpo_operator.settings import Settings
from grpo_operator.sweeps.reconcile import SweepReconciler
from grpo_operator.work_queue import WorkQueue

# Most of them wait for a pod or for their turn; the reconciler bounds both.
_WORKERS = 2048
_SESSION_WORKERS = 64
_CLEANUP_WORKERS = 4
_METRICS_PORT = 8080
_HEALTH_ENDPOINT = "http://0.0.0.0:8081/healthz"


def _kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to watch every CRD and namespace.
    settings.scanning.disabled = True
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 30
    settings.networking.request_timeout = 60
    for kind in OBSERVED_KINDS:
        settings.watching.label_selectors[KINDS[kind].api_version, KINDS[kind].plural] = naming.UID_LABEL
    return settings


def _registry(
    cluster: KubeCluster, queue: WorkQueue, of_sessions: WorkQueue, of_cleanups: WorkQueue
) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        obj = dict(event["object"])
        for key in cluster.note(obj, is_deleted=event["type"] == "DELETED"):
            # Session pods come and go by the hundred, and their own passes repeat by the clock.
            if not naming.is_session(obj):
                queue.add(key)
            if obj["kind"] in RUNS or naming.label_of(obj, naming.COMPONENT_LABEL) == "sandbox":
                of_sessions.add(key)
            if cluster.cleanup_jobs(key):
                of_cleanups.add(key)

    async def log_in(**kwargs: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)

    kopf.on.login(registry=registry)(log_in)
    for kind in (*RESOURCES, *OBSERVED_KINDS):
        kopf.on.event(KINDS[kind].api_version, KINDS[kind].plural, id=kind, registry=registry)(on_event)
    return registry


async def operate(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT, or until the Lease is lost."""
    # Idle connections to a thousand pods would pass a common limit on open files.
    connector = aiohttp.TCPConnector(limit=POLLS_AT_ONCE, force_close=True)
    async with (
        connect() as api,
        aiohttp.ClientSession(connector=connector) as http,
        asyncio.TaskGroup() as group,
    ):
        cluster = KubeCluster(api)
        runs, sweeps = Reconciler(cluster, settings, http), SweepReconciler(cluster)
        queue = WorkQueue(lambda key: (sweeps if key.kind == SWEEP else runs).reconcile(key))
        of_sessions = WorkQueue(SessionPodReconciler(cluster, settings, http).reconcile, is_measured=False)
        of_cleanups = WorkQueue(CleanupReconciler(cluster).reconcile, is_measured=False)

        async def lead() -> None:
            # Only the leader exports the runs, so that no series is there twice.
            prometheus_client.REGISTRY.register(metrics.RunCollector(cluster.runs))
            metrics.LEADER.set(1)
            metrics.PENDING.set_function(queue.length)
            await asyncio.gather(
                queue.run(_WORKERS), of_sessions.run(_SESSION_WORKERS), of_cleanups.run(_CLEANUP_WORKERS)
            )

        prometheus_client.start_http_server(_METRICS_PORT)
        # A replica that waits keeps watching, so it takes over with every run in its cache and its queue.
        workers = group.create_task(
            Lease(api, *settings.lease).hold_during(lead) if settings.lease else lead()
        )
        await kopf.operator(
            registry=_registry(cluster, queue, of_sessions, of_cleanups),
            settings=_kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
            liveness_endpoint=_HEALTH_ENDPOINT,
        )
        workers.cancel()
