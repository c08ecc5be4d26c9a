"""The cluster as Kubernetes: a cache that watches feed, and the API server behind it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from grpo_api.base import Document, Json
from grpo_api.kinds import RESOURCES
from grpo_api.run import RUNS, Run
from grpo_api.sweep import GRPOSweep
from grpo_operator import naming, origin
from grpo_operator.cleanup.plan import KIND_ANNOTATION
from grpo_operator.cluster import Key, Outdated, Rejected, WebhookUnavailable
from grpo_operator.kinds import KINDS, OBSERVED_KINDS
from grpo_operator.kube_api import REQUEST_ERRORS, ApiError, KubeApi
from grpo_operator.observed import Observed
from grpo_operator.resources import storage
from grpo_operator.resources.scheduling import is_suspended
from grpo_operator.status import Event

logger = logging.getLogger(__name__)

_MANAGER = "grpo-operator"
# Strict, so that a mistake inside a user's `affinity` or `volumes` is reported and not dropped.
_WRITE_OPTIONS = {"fieldManager": _MANAGER, "fieldValidation": "Strict"}
_DISCOVERY_SECONDS = 10


def _path(obj: Json, *, named: bool = True) -> str:
    return KINDS[obj["kind"]].path(obj["metadata"]["namespace"], obj["metadata"]["name"] if named else "")


def _level(obj: Json) -> int:
    """There is a session pod for each episode."""
    return logging.DEBUG if naming.is_session(obj) else logging.INFO


def _slim(obj: Json) -> Json:
    """Without the largest parts that no plan reads."""
    metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
    slim = {key: value for key, value in obj.items() if key != "data"} | {"metadata": metadata}
    if obj["kind"] == "Pod":
        slim["spec"] = {
            group: [{"ports": c.get("ports", []), "resources": c.get("resources", {})} for c in containers]
            for group, containers in obj["spec"].items()
            if group in ("initContainers", "containers")
        }
    elif obj["kind"] in ("Deployment", "Job", "PyTorchJob"):
        slim["spec"] = {"suspend": is_suspended(obj)}
    elif obj["kind"] in ("NetworkPolicy", "Service"):
        slim["spec"] = {}
    return slim


@contextmanager
def _explaining_refusal(obj: Json) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        message = f"Kubernetes refuses {obj['kind']} {obj['metadata']['name']}: {error}"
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
        if error.status in (404, 409):
            raise Outdated from None
        raise


class KubeCluster:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._runs: dict[Key, Json] = {}
        self._keys: dict[str, Key] = {}
        """By uid."""
        self._children: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        """By the uid of their run or sweep, and then by their own."""
        self._cleanup_jobs: defaultdict[Key, dict[str, Json]] = defaultdict(dict)
        """By the name of their run, which they outlive, and then by their own uid."""
        self._claims: dict[Key, Mapping[str, Json]] = {}
        self._serves_pytorchjob, self._discovered_at = False, -float("inf")
        self._discovering = asyncio.Lock()

    def note(self, obj: Json, *, is_deleted: bool) -> list[Key]:
        """Takes an object from a watch, and returns the runs and sweeps that it bears on."""
        metadata, slim, keys = obj["metadata"], _slim(obj), []
        uid, is_ours = metadata["uid"], obj["kind"] in RESOURCES
        if is_ours:
            keys.append(key := Key(metadata["namespace"], metadata["name"], obj["kind"]))
            if not is_deleted:
                self._keys[uid] = key
                self._keep_newer(key, slim)
            elif self._keys.pop(uid, None) and self._runs.get(key, obj)["metadata"]["uid"] == uid:
                self._runs.pop(key, None)
                self._claims.pop(key, None)
        if owner := naming.label_of(obj, naming.SWEEP_UID_LABEL if is_ours else naming.UID_LABEL):
            self._children[owner][uid] = slim
            if is_deleted:
                del self._children[owner][uid]
                if not self._children[owner]:
                    del self._children[owner]
            keys += filter(None, [self._keys.get(owner)])
        if (kind := naming.annotation_of(obj, KIND_ANNOTATION)) in RUNS and obj["kind"] == "Job":
            keys.append(key := Key(metadata["namespace"], naming.label_of(obj, naming.RUN_LABEL) or "", kind))
            self._cleanup_jobs[key][uid] = slim
            if is_deleted:
                del self._cleanup_jobs[key][uid]
                if not self._cleanup_jobs[key]:
                    del self._cleanup_jobs[key]
        return keys

    def cleanup_jobs(self, key: Key) -> list[Json]:
        return list(self._cleanup_jobs.get(key, {}).values())

    def _keep_newer(self, key: Key, run: Json) -> None:
        """The answer to a write can come before the watch has told of earlier ones."""
        known = self._runs.get(key, run)
        if int(known["metadata"]["resourceVersion"]) <= int(run["metadata"]["resourceVersion"]):
            self._runs[key] = run

    def runs(self) -> list[Json]:
        return [run for key, run in list(self._runs.items()) if key.kind in RUNS]

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        if not fresh:
            return self._runs.get(key)
        return await self._api.get(KINDS[key.kind].path(key.namespace, key.name))

    def _cached_children(self, uid: str, namespace: str) -> list[Json]:
        # Anyone can put a label on an object of their own namespace.
        return [
            obj for obj in self._children.get(uid, {}).values() if obj["metadata"]["namespace"] == namespace
        ]

    async def runs_of(self, sweep: GRPOSweep, *, fresh: bool) -> list[Json]:
        namespace, uid = sweep.metadata.namespace or "default", sweep.metadata.uid
        if fresh:
            return await self._list("GRPORun", namespace, f"{naming.SWEEP_UID_LABEL}={uid}")
        return self._cached_children(uid, namespace)

    async def pods(self, key: Key, component: naming.Component) -> list[Json]:
        run = self._runs.get(key)
        children = self._cached_children(run["metadata"]["uid"], key.namespace) if run else []
        return Observed(tuple(children)).pods(component)

    async def observe(self, run: Run, *, fresh: bool) -> Observed:
        namespace, uid = run.metadata.namespace or "default", run.metadata.uid
        key, source, wanted = Key(namespace, run.metadata.name, run.kind), None, run.spec.model.from_run
        # No watch tells of these two, and only a run that waits can act on news of them.
        is_waiting = run.status is None or run.status.phase in ("Pending", "Restarting")
        if fresh or is_waiting or key not in self._claims:
            await self._discover()
            self._claims[key] = await self._foreign_claims(run, namespace)
        if fresh:
            children = await self.children(namespace, uid)
        else:
            children = [obj for obj in self._cached_children(uid, namespace) if not naming.is_session(obj)]
        if wanted and origin.is_awaited(run):
            source = await self.get_run(Key(namespace, wanted.name, wanted.kind), fresh=fresh)
        children.sort(key=lambda obj: obj["metadata"]["name"])
        return Observed(tuple(children), self._claims.get(key, {}), self._serves_pytorchjob, source=source)

    async def children(self, namespace: str, uid: str) -> list[Json]:
        kinds = [kind for kind in OBSERVED_KINDS if kind != "PyTorchJob" or self._serves_pytorchjob]
        selector = f"{naming.UID_LABEL}={uid},{naming.COMPONENT_LABEL}!=session"
        # Pods last: a workload that has finished must not be seen beside pods that have not.
        lists = await asyncio.gather(*(self._list(k, namespace, selector) for k in kinds if k != "Pod"))
        return [obj for items in (*lists, await self._list("Pod", namespace, selector)) for obj in items]

    async def _discover(self) -> None:
        async with self._discovering:
            if time.monotonic() - self._discovered_at < _DISCOVERY_SECONDS:
                return
            kind = KINDS["PyTorchJob"]
            served = (await self._api.get(kind.root) or {}).get("resources", ())
            self._serves_pytorchjob = any(resource["name"] == kind.plural for resource in served)
            self._discovered_at = time.monotonic()

    async def _list(self, kind: str, namespace: str, selector: str) -> list[Json]:
        found = await self._api.get(KINDS[kind].path(namespace), query={"labelSelector": selector}) or {}
        return [_slim(item | {"kind": kind}) for item in found.get("items", ())]

    async def _foreign_claims(self, run: Run, namespace: str) -> dict[str, Json]:
        kind = KINDS["PersistentVolumeClaim"]
        found = {
            name: await self._api.get(kind.path(namespace, name))
            for name in storage.foreign_claims(run).values()
        }
        return {name: _slim(claim) for name, claim in found.items() if claim}

    async def create(self, obj: Json) -> bool:
        try:
            with _explaining_refusal(obj):
                await self._api.call("POST", _path(obj, named=False), query=_WRITE_OPTIONS, body=obj)
        except ApiError as error:
            if error.status == 409:
                return False
            raise
        logger.log(_level(obj), "Created %s", _path(obj))
        return True

    async def apply(self, obj: Json) -> None:
        query = _WRITE_OPTIONS | {"force": "true"}
        with _explaining_refusal(obj):
            await self._api.call(
                "PATCH", _path(obj), query=query, body=obj, content_type="application/apply-patch+yaml"
            )
        logger.info("Applied %s", _path(obj))

    async def patch(self, obj: Json, changes: Json) -> None:
        body = changes | {"metadata": changes["metadata"] | {"uid": obj["metadata"]["uid"]}}
        with _noticing_change(), _explaining_refusal(obj):
            await self._api.call(
                "PATCH",
                _path(obj),
                query=_WRITE_OPTIONS,
                body=body,
                content_type="application/merge-patch+json",
            )
        logger.info("Patched %s", _path(obj))

    async def delete(self, obj: Json, grace_seconds: int | None = None) -> None:
        # A Job's pods are orphaned, and keep their GPUs, unless a policy is given.
        options: Json = {"propagationPolicy": "Background", "preconditions": {"uid": obj["metadata"]["uid"]}}
        grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
        with suppress(Outdated), _noticing_change():
            await self._api.call("DELETE", _path(obj), body=options | grace)
        logger.log(_level(obj), "Deleted %s", _path(obj))

    async def write_status(self, run: Json, status: Document) -> None:
        body = run | {"status": status.to_json()}
        with _noticing_change():
            stored = await self._api.call(
                "PUT", f"{_path(run)}/status", query={"fieldManager": _MANAGER}, body=body
            )
        if key := self._keys.get(run["metadata"]["uid"]):
            self._keep_newer(key, _slim(stored))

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
            await self._api.call("POST", KINDS["Event"].path(metadata["namespace"]), body=body)
        except REQUEST_ERRORS as error:
            # The status already says the same, so a lost Event is not worth another pass.
            logger.warning("No Event %s for %s: %s", event.reason, metadata["name"], error)
