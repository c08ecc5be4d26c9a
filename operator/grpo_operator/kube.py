"""The cluster as Kubernetes: a cache that watches feed, and the API server behind it."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

import aiohttp

from grpo_api.base import Json
from grpo_api.run import KIND, GRPORun
from grpo_api.status import Status
from grpo_operator import naming
from grpo_operator.cluster import Key, Outdated, Rejected
from grpo_operator.kinds import KINDS, OBSERVED_KINDS
from grpo_operator.kube_api import ApiError, KubeApi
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


def _slim(obj: Json) -> Json:
    """Without the largest parts that no plan reads."""
    metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
    slim = {key: value for key, value in obj.items() if key != "data"} | {"metadata": metadata}
    if obj["kind"] == "Pod":
        slim["spec"] = {"containers": [{"ports": c.get("ports", [])} for c in obj["spec"]["containers"]]}
    elif obj["kind"] in ("Deployment", "Job", "PyTorchJob"):
        slim["spec"] = {"suspend": is_suspended(obj)}
    return slim


@contextmanager
def _explaining_refusal(obj: Json) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        # Server-side apply reports an unknown field as 500.
        if error.status in (400, 403, 413, 422) or "failed to create typed patch" in str(error):
            raise Rejected(f"Kubernetes refuses {obj['kind']} {obj['metadata']['name']}: {error}") from None
        raise


class KubeCluster:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._runs: dict[Key, Json] = {}
        self._children: defaultdict[Key, dict[str, Json]] = defaultdict(dict)
        self._claims: dict[Key, Mapping[str, Json]] = {}
        self._serves_pytorchjob, self._discovered_at = False, -float("inf")

    def note(self, obj: Json, *, is_deleted: bool) -> Key:
        """Takes an object from a watch, and returns the run that it bears on."""
        metadata = obj["metadata"]
        if obj["kind"] == KIND:
            key = Key(metadata["namespace"], metadata["name"])
            if is_deleted:
                self._runs.pop(key, None)
                self._claims.pop(key, None)
            else:
                self._runs[key] = _slim(obj)
            return key
        key = Key(metadata["namespace"], naming.label_of(obj, naming.RUN_LABEL) or "")
        self._children[key][metadata["uid"]] = _slim(obj)
        if is_deleted:
            del self._children[key][metadata["uid"]]
            if not self._children[key]:
                del self._children[key]
        return key

    def runs(self) -> list[Json]:
        return list(self._runs.values())

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        return (
            await self._api.get(KINDS[KIND].path(key.namespace, key.name)) if fresh else self._runs.get(key)
        )

    async def observe(self, run: GRPORun, *, fresh: bool) -> Observed:
        key, uid = Key(run.metadata.namespace or "default", run.metadata.name), run.metadata.uid
        if fresh:
            await self._discover()
            kinds = [kind for kind in OBSERVED_KINDS if kind != "PyTorchJob" or self._serves_pytorchjob]
            # Pods last: a workload that has finished must not be seen beside pods that have not.
            lists = await asyncio.gather(*(self._list(k, key.namespace, uid) for k in kinds if k != "Pod"))
            children = [
                obj for items in (*lists, await self._list("Pod", key.namespace, uid)) for obj in items
            ]
            self._claims[key] = await self._foreign_claims(run, key.namespace)
        else:
            known = self._children.get(key, {}).values()
            children = [obj for obj in known if naming.label_of(obj, naming.UID_LABEL) == uid]
        children.sort(key=lambda obj: obj["metadata"]["name"])
        return Observed(tuple(children), self._claims.get(key, {}), self._serves_pytorchjob)

    async def _discover(self) -> None:
        if time.monotonic() - self._discovered_at > _DISCOVERY_SECONDS:
            kind = KINDS["PyTorchJob"]
            served = (await self._api.get(kind.root) or {}).get("resources", ())
            self._serves_pytorchjob = any(resource["name"] == kind.plural for resource in served)
            self._discovered_at = time.monotonic()

    async def _list(self, kind: str, namespace: str, uid: str) -> list[Json]:
        query = {"labelSelector": f"{naming.UID_LABEL}={uid}"}
        found = await self._api.get(KINDS[kind].path(namespace), query=query) or {}
        return [_slim(item | {"kind": kind}) for item in found.get("items", ())]

    async def _foreign_claims(self, run: GRPORun, namespace: str) -> dict[str, Json]:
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
        logger.info("Created %s", _path(obj))
        return True

    async def apply(self, obj: Json) -> None:
        query = _WRITE_OPTIONS | {"force": "true"}
        with _explaining_refusal(obj):
            await self._api.call(
                "PATCH", _path(obj), query=query, body=obj, content_type="application/apply-patch+yaml"
            )
        logger.info("Applied %s", _path(obj))

    async def delete(self, obj: Json, grace_seconds: int | None = None) -> None:
        # A Job's pods are orphaned, and keep their GPUs, unless a policy is given.
        options: Json = {"propagationPolicy": "Background", "preconditions": {"uid": obj["metadata"]["uid"]}}
        grace = {} if grace_seconds is None else {"gracePeriodSeconds": grace_seconds}
        try:
            await self._api.call("DELETE", _path(obj), body=options | grace)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
        logger.info("Deleted %s", _path(obj))

    async def write_status(self, run: Json, status: Status) -> None:
        try:
            body = run | {"status": status.to_json()}
            await self._api.call("PUT", f"{_path(run)}/status", query={"fieldManager": _MANAGER}, body=body)
        except ApiError as error:
            if error.status in (404, 409):
                raise Outdated from None
            raise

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
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            # The status already says the same, so a lost Event is not worth another pass.
            logger.warning("No Event %s for %s: %s", event.reason, metadata["name"], error)
