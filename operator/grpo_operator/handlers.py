"""Wires kopf's watches to the queue. Handlers only note what changed: every decision is in `plan`."""

import asyncio
from typing import Any

import aiohttp
import kopf

from grpo_api.run import KIND
from grpo_operator import naming
from grpo_operator.kinds import KINDS, OBSERVED_KINDS
from grpo_operator.kube import KubeCluster
from grpo_operator.kube_api import connect
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings
from grpo_operator.work_queue import WorkQueue

_WORKERS = 32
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


def _registry(cluster: KubeCluster, queue: WorkQueue) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    async def on_event(event: kopf.RawEvent, **_: Any) -> None:
        queue.add(cluster.note(dict(event["object"]), is_deleted=event["type"] == "DELETED"))

    async def log_in(**kwargs: Any) -> kopf.ConnectionInfo | None:
        return kopf.login_with_service_account(**kwargs) or kopf.login_with_kubeconfig(**kwargs)

    kopf.on.login(registry=registry)(log_in)
    for kind in (KIND, *OBSERVED_KINDS):
        kopf.on.event(KINDS[kind].api_version, KINDS[kind].plural, id=kind, registry=registry)(on_event)
    return registry


async def operate(settings: Settings) -> None:
    """Runs until SIGTERM or SIGINT."""
    async with connect() as api, aiohttp.ClientSession() as http, asyncio.TaskGroup() as group:
        cluster = KubeCluster(api)
        queue = WorkQueue(Reconciler(cluster, settings, http).reconcile)
        workers = group.create_task(queue.run(_WORKERS))
        await kopf.operator(
            registry=_registry(cluster, queue),
            settings=_kopf_settings(),
            standalone=True,
            clusterwide=not settings.namespaces,
            namespaces=settings.namespaces,
            liveness_endpoint=_HEALTH_ENDPOINT,
        )
        workers.cancel()
