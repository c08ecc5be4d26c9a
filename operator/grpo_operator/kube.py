"""The cluster as Kubernetes: a cache that watches feed, and the API server behind it."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from grpo_api.base import Document, Json
from grpo_api.envelope import Backend
from grpo_api.run import Run
from grpo_api.sweep import GRPOSweep
from grpo_operator import naming, origin, parsing
from grpo_operator.backends import WORKLOADS
from grpo_operator.cache import Cache
from grpo_operator.cluster import Key, Outdated, Rejected, WebhookUnavailable
from grpo_operator.kinds import KINDS, OBSERVED_KINDS
from grpo_operator.kube_api import REQUEST_ERRORS, ApiError, KubeApi
from grpo_operator.observed import Observed
from grpo_operator.resources import storage
from grpo_operator.status import Event
from grpo_operator.views import Child, Claim, Pod

logger = logging.getLogger(__name__)

_MANAGER = "grpo-operator"
_CHANGED = (404, 409)
# Strict, so that a mistake inside a user's `affinity` or `volumes` is reported and not dropped.
_WRITE_OPTIONS = {"fieldManager": _MANAGER, "fieldValidation": "Strict"}


def _path(obj: Json, *, named: bool = True) -> str:
    return KINDS[obj["kind"]].path(obj["metadata"]["namespace"], obj["metadata"]["name"] if named else "")


def _level(component: str | None) -> int:
    """There is a session pod for each episode."""
    return logging.DEBUG if component == "session" else logging.INFO


@contextmanager
def _explaining_refusal(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        message = f"Kubernetes refuses {kind} {name}: {error}"
        if error.status == 500 and "failed calling webhook" in str(error):
            raise WebhookUnavailable(message) from None
        # Server-side apply reports an unknown field as 500.
        if error.status in (400, 403, 413, 422) or "failed to create typed patch" in str(error):
            raise Rejected(message) from None
        raise


@contextmanager
def _noticing_change() -> Iterator[None]:
    """The object is gone, or is no longer the one that the request was made for."""
    try:
        yield
    except ApiError as error:
        if error.status in _CHANGED:
            raise Outdated from None
        raise


class KubeCluster:
    def __init__(
        self,
        api: KubeApi,
        cache: Cache,
        backends: Sequence[Backend],
        seconds_to_act: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`seconds_to_act` says for how long no other replica can lead."""
        self._api, self._cache, self._backends, self._seconds_to_act = api, cache, backends, seconds_to_act
        self.kinds = [kind for kind in OBSERVED_KINDS if kind in backends or kind not in WORKLOADS]
        """Those that a run's children can have here."""
        self._claims: dict[Key, Mapping[str, Claim]] = {}

    def cleanup_jobs(self, key: Key) -> list[Child]:
        return self._cache.cleanup_jobs(key)

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        if fresh:
            return await self._api.get(KINDS[key.kind].path(key.namespace, key.name))
        if (stored := self._cache.stored(key)) is None:
            self._claims.pop(key, None)
        return stored

    async def runs_of(self, sweep: GRPOSweep, *, fresh: bool) -> list[Json]:
        namespace, uid = sweep.metadata.namespace or "default", sweep.metadata.uid
        if fresh:
            return await self._list("GRPORun", namespace, f"{naming.SWEEP_UID_LABEL}={uid}")
        keys = (Key(namespace, run.name, run.kind) for run in self._cache.children(namespace, uid))
        return [run for key in keys if (run := self._cache.stored(key))]

    async def pods(self, key: Key, component: naming.Component) -> list[Pod]:
        children = self._cache.children(key.namespace, self._cache.uid_of(key) or "")
        return Observed(tuple(children)).pods(component)

    async def observe(self, run: Run, *, fresh: bool) -> Observed:
        namespace, uid = run.metadata.namespace or "default", run.metadata.uid
        key, source, wanted = Key(namespace, run.metadata.name, run.kind), None, run.spec.model.from_run
        # No watch tells of these, and only a run that waits can act on news of them.
        is_waiting = run.status is None or run.status.phase in ("Pending", "Restarting")
        is_settled = run.status is not None and run.status.is_settled
        if fresh or is_waiting or not (is_settled or key in self._claims):
            self._claims[key] = await self._foreign_claims(run, namespace)
        if fresh:
            children = await self.children(namespace, uid)
        else:
            children = [obj for obj in self._cache.children(namespace, uid) if obj.component != "session"]
        if wanted and origin.is_awaited(run):
            source = await self.get_run(Key(namespace, wanted.name, wanted.kind), fresh=fresh)
        children.sort(key=lambda obj: obj.name)
        return Observed(tuple(children), self._claims.get(key, {}), self._backends, source=source)

    async def children(self, namespace: str, uid: str) -> list[Child]:
        selector = f"{naming.UID_LABEL}={uid},{naming.COMPONENT_LABEL}!=session"
        # Pods last: a workload that has finished must not be seen beside pods that have not.
        lists = await asyncio.gather(*(self._list(k, namespace, selector) for k in self.kinds if k != "Pod"))
        pods = await self._list("Pod", namespace, selector)
        return [parsing.view(obj) for items in (*lists, pods) for obj in items]

    async def _list(self, kind: str, namespace: str, selector: str) -> list[Json]:
        found = await self._api.get(KINDS[kind].path(namespace), query={"labelSelector": selector}) or {}
        return [item | {"kind": kind} for item in found.get("items", ())]

    async def _foreign_claims(self, run: Run, namespace: str) -> dict[str, Claim]:
        kind = KINDS["PersistentVolumeClaim"]
        found = {
            name: await self._api.get(kind.path(namespace, name))
            for name in storage.foreign_claims(run).values()
        }
        return {name: parsing.claim(claim) for name, claim in found.items() if claim}

    async def _write(self, method: str, path: str, **options: Any) -> Json:
        """A replica that wakes from a freeze may get here before it finds that it has lost the Lease."""
        if self._seconds_to_act() <= 0:
            raise Outdated
        return await self._api.call(method, path, **options)

    async def create(self, obj: Json) -> bool:
        try:
            with _explaining_refusal(obj["kind"], obj["metadata"]["name"]):
                await self._write("POST", _path(obj, named=False), query=_WRITE_OPTIONS, body=obj)
        except ApiError as error:
            if error.status == 409:
                return False
            raise
        logger.log(_level(obj["metadata"]["labels"].get(naming.COMPONENT_LABEL)), "Created %s", _path(obj))
        return True

    async def apply(self, obj: Json) -> None:
        query = _WRITE_OPTIONS | {"force": "true"}
        with _explaining_refusal(obj["kind"], obj["metadata"]["name"]):
            await self._write(
                "PATCH", _path(obj), query=query, body=obj, content_type="application/apply-patch+yaml"
            )
        logger.info("Applied %s", _path(obj))

    async def patch(self, obj: Child, changes: Json) -> None:
        path = KINDS[obj.kind].path(obj.namespace, obj.name)
        body = changes | {"metadata": changes["metadata"] | {"uid": obj.uid}}
        with _noticing_change(), _explaining_refusal(obj.kind, obj.name):
            await self._write(
                "PATCH", path, query=_WRITE_OPTIONS, body=body, content_type="application/merge-patch+json"
            )
        logger.info("Patched %s", path)

    async def delete(self, obj: Child, grace_seconds: int | None = None) -> None:
        path = KINDS[obj.kind].path(obj.namespace, obj.name)
        # A Job's pods are orphaned, and keep their GPUs, unless a policy is given.
        options: Json = {"propagationPolicy": "Background", "preconditions": {"uid": obj.uid}}
        grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
        try:
            await self._write("DELETE", path, body=options | grace)
        except ApiError as error:
            if error.status not in _CHANGED:
                raise
        logger.log(_level(obj.component), "Deleted %s", path)

    async def write_status(self, run: Json, status: Document) -> None:
        body = run | {"status": status.to_json()}
        with _noticing_change():
            stored = await self._write(
                "PUT", f"{_path(run)}/status", query={"fieldManager": _MANAGER}, body=body
            )
        self._cache.keep_newer(stored)

    async def record(self, run: Json, event: Event) -> None:
        metadata, now = run["metadata"], datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        about = {key: metadata[key] for key in ("name", "namespace", "uid")}
        body = {
            "metadata": {"generateName": f"{metadata['name']}-"},
            "involvedObject": about | {"apiVersion": run["apiVersion"], "kind": run["kind"]},
            "type": "Warning" if event.is_warning else "Normal",
            "reason": event.reason,
            "message": event.message[:1024],
            "source": {"component": _MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._write("POST", KINDS["Event"].path(metadata["namespace"]), body=body)
        except REQUEST_ERRORS as error:
            # The status already says the same, so a lost Event is not worth another pass.
            logger.warning("No Event %s for %s: %s", event.reason, metadata["name"], error)
