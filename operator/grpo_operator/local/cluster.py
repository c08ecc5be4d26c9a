"""The cluster as this machine. It plays the Job and Deployment controllers; the planner is the operator's."""

import asyncio
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial

import aiohttp

from grpo_api.base import Document, Json
from grpo_api.redaction import redacted
from grpo_api.run import Run
from grpo_operator import naming, parsing
from grpo_operator.cluster import Key
from grpo_operator.local.folders import save_run
from grpo_operator.local.machine import LOOPBACK
from grpo_operator.local.node import Node
from grpo_operator.local.pods import LocalPod
from grpo_operator.local.restarts import Restarting
from grpo_operator.observed import Observed
from grpo_operator.resources import storage
from grpo_operator.status import Event
from grpo_operator.views import Child, Claim, Pod

_BOUND = {"status": {"phase": "Bound"}}


def _identity(obj: Json) -> tuple[str, str]:
    return obj["kind"], obj["metadata"]["name"]


def _is_pool(obj: Json) -> bool:
    return obj["kind"] == "Deployment" and parsing.view(obj).component == "pool"


def _failure_to_start(servers: Sequence[LocalPod]) -> str | None:
    """vLLM's error, if every server has died and none has ever come up."""
    endings = [pod.main.last_ending for pod in servers if isinstance(pod.main, Restarting)]
    if any(pod.has_been_ready for pod in servers) or not (endings and all(endings) and endings[0]):
        return None
    return redacted(endings[0]["message"]).strip()


class LocalCluster:
    def __init__(
        self,
        node: Node,
        companions: Sequence[Json],
        http: aiohttp.ClientSession,
        on_event: Callable[[Event], None],
        source: Json | None,
    ) -> None:
        """`companions` are the ConfigMaps and Secrets that came in the manifest's file."""
        self._source = source
        self._node, self._http, self._on_event = node, http, on_event
        self.run = node.run.to_json()
        self._objects = {_identity(obj): obj for obj in companions}
        self._pods: dict[tuple[str, str], list[LocalPod]] = {}
        self._leaving: list[LocalPod] = []
        self._router_is_ready = False
        self.failure: str | None = None
        """Why the router or the pool has never come up. On one machine, nothing will change that."""

    def _all_pods(self) -> list[LocalPod]:
        return [pod for group in (*self._pods.values(), self._leaving) for pod in group]

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        return self.run

    async def observe(self, run: Run, *, fresh: bool) -> Observed:
        for pod in [pod for pod in self._leaving if pod.is_over]:
            self._leaving.remove(pod)
            pod.remove_volumes()
        children = [
            parsing.view(obj | await self._status(obj))
            for obj in self._objects.values()
            if obj["kind"] != "Secret" and naming.UID_LABEL in (obj["metadata"].get("labels") or ())
        ]
        pods = [parsing.pod(pod.as_object()) for pod in self._all_pods()]
        # The run's folder stands in for every claim.
        claim = partial(Claim, kind="PersistentVolumeClaim", namespace="default", uid="", is_bound=True)
        names = storage.foreign_claims(run).values()
        claims = {name: claim(name=name, access_modes=("ReadWriteMany",)) for name in names}
        return Observed((*children, *pods), claims, source=self._source)

    async def pods(self, key: Key, component: naming.Component) -> list[Pod]:
        pods = (parsing.pod(pod.as_object()) for group in self._pods.values() for pod in group)
        return Observed(tuple(pods)).pods(component)

    def _start_pods(self, obj: Json) -> None:
        """Does nothing if it has them, and is tried again while they wait for GPUs."""
        if obj["kind"] not in ("Job", "Deployment") or self._pods.get(_identity(obj)):
            return
        if obj["kind"] == "Job":
            self._pods[_identity(obj)] = self._node.start_job(obj, self._objects)
        elif _is_pool(obj):
            self._pods[_identity(obj)] = self._node.start_pool(obj, self._objects)
        else:
            self._pods[_identity(obj)] = [self._node.start_router(obj, self._objects)]

    async def _status(self, obj: Json) -> Json:
        self._start_pods(obj)
        if _is_pool(obj):
            if (error := _failure_to_start(self._pods[_identity(obj)])) is not None:
                self.failure = f"spec.rollout.pool: its servers cannot start on this machine: {error}"
        elif obj["kind"] == "Deployment":
            return {"status": {"readyReplicas": int(await self._keep_serving(obj))}}
        return _BOUND if obj["kind"] == "PersistentVolumeClaim" else {}

    async def _keep_serving(self, deployment: Json) -> bool:
        (pod,) = self._pods[_identity(deployment)]
        if ended := pod.main.ended:
            if self._router_is_ready:
                self._pods[_identity(deployment)] = [self._node.start_router(deployment, self._objects)]
            else:
                error = ended["message"].strip()
                self.failure = f"spec.sandbox: the router cannot start on this machine: {error}"
            self._router_is_ready = False
        elif not self._router_is_ready:
            probe = deployment["spec"]["template"]["spec"]["containers"][0]["readinessProbe"]["httpGet"]
            url = f"http://{LOOPBACK}:{pod.port['containerPort']}{probe['path']}"
            try:
                async with self._http.get(url, timeout=aiohttp.ClientTimeout(total=5)) as response:
                    self._router_is_ready = response.ok
            except (aiohttp.ClientError, TimeoutError):
                return False
        return self._router_is_ready

    async def create(self, obj: Json) -> bool:
        if _identity(obj) in self._objects:
            return False
        identity = {"uid": str(uuid.uuid4()), "creationTimestamp": datetime.now(UTC).isoformat()}
        obj = obj | {"metadata": obj["metadata"] | identity}
        self._objects[_identity(obj)] = obj
        self._start_pods(obj)
        return True

    async def apply(self, obj: Json) -> None:
        await self.create(obj)  # the spec cannot change while it runs here

    async def delete(self, obj: Child, grace_seconds: int | None = None) -> None:
        if grace_seconds is not None:
            for pod in (pod for pod in self._all_pods() if pod.name == obj.name):
                pod.stop(grace_seconds)
        self._remove((obj.kind, obj.name))

    def _remove(self, identity: tuple[str, str]) -> None:
        self._objects.pop(identity, None)
        for pod in self._pods.pop(identity, ()):
            pod.stop()
            self._leaving.append(pod)

    async def write_status(self, run: Json, status: Document) -> None:
        self.run = run | {"status": status.to_json()}
        save_run(self._node.run_dir, self.run)

    async def record(self, run: Json, event: Event) -> None:
        self._on_event(event)

    async def close(self, hurry: asyncio.Event) -> None:
        """Ends every process, and waits for it. Trainers get their time to save, until `hurry` is set."""
        for identity in list(self._objects):
            self._remove(identity)
        while not all([pod.is_over for pod in self._leaving]):  # noqa: C419 (each look may kill one)
            for pod in self._leaving if hurry.is_set() else ():
                pod.stop(0)
            await asyncio.sleep(0.05)
