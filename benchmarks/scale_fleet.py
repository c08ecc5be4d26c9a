"""Runs with all their children as objects, and one server that answers for every training pod.

There is no controller for JobSet and no kubelet takes these pods, so what they would write is written here.
"""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from ipaddress import ip_network
from typing import Any, TypeVar

from aiohttp import web

from controller.busy_world import MATH, Busy
from grpo_api.base import Json
from grpo_api.reports import ProgressReport
from grpo_api.status import Progress
from grpo_api.validation import parse_run
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import KubeApi
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from support.runs import manifest

NAMESPACES = [f"fleet-{number}" for number in range(20)]
POD_NETWORK = ip_network("10.250.0.0/16")
PORT = 8090
_AT_ONCE = 8
_SPEC = {
    "preflight": {"enabled": False},
    "storage": {"url": "s3://fleet/runs", "secretName": "s3"},
    "workers": {"backend": "JobSet"},
}
_METRICS = {f"some/metric_{number}": 0.123456 for number in range(30)}
_COMPLETED = {
    "type": "Completed",
    "status": "True",
    "reason": "Done",
    "message": "",
    "lastTransitionTime": "2026-01-01T12:00:00Z",
}
T = TypeVar("T")


@dataclass(frozen=True)
class Member:
    number: int

    @property
    def name(self) -> str:
        return f"run-{self.number:05d}"

    @property
    def namespace(self) -> str:
        return NAMESPACES[self.number % len(NAMESPACES)]

    @property
    def address(self) -> str:
        return str(POD_NETWORK[self.number + 1])

    def path(self, kind: str = "GRPORun") -> str:
        return KINDS[kind].path(self.namespace, self.name)


def for_loading(crd: Any) -> Any:
    """The CRD with no rules, and with a status that is stored at once. That fills a cluster twice as fast."""
    if isinstance(crd, dict):
        left_out = ("x-kubernetes-validations", "subresources")
        return {key: for_loading(value) for key, value in crd.items() if key not in left_out}
    return list(map(for_loading, crd)) if isinstance(crd, list) else crd


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[Any]]) -> None:
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(_AT_ONCE)))


async def patch(api: KubeApi, path: str, body: Json) -> Json:
    return await api.call("PATCH", path, body=body, content_type="application/merge-patch+json")


def pod_status(member: Member, state: Json) -> Json:
    main = {
        "name": "pytorch",
        "state": state,
        "image": "none",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
    }
    phase = "Running" if "running" in state else "Failed" if state["terminated"]["exitCode"] else "Succeeded"
    address = {"podIP": member.address, "podIPs": [{"ip": member.address}]}
    return {"status": {"phase": phase, "containerStatuses": [main], **address}}


class Fleet:
    def __init__(self, api: KubeApi) -> None:
        self._api = api
        world = Busy(benchmarks=MATH, checkpoints={"keep": 2})
        self._finished = world.save(*range(1, 11)).complete().drain().status.to_json()

    async def _create(self, obj: Json) -> Json:
        return await self._api.call("POST", KINDS[obj["kind"]].path(obj["metadata"]["namespace"]), body=obj)

    async def add(self, member: Member, *, is_live: bool) -> None:
        """One that is not live has ended well, with ten scored checkpoints."""
        document = manifest(member.name, **_SPEC, benchmarks=[] if is_live else MATH)
        document["metadata"]["namespace"] = member.namespace
        run = await self._create(document if is_live else document | {"status": self._finished})
        *others, jobset = first_objects(parse_run(run, ""), "JobSet", Settings())
        for obj in others:
            await self._create(obj)
        jobset = await self._create(jobset if is_live else jobset | {"status": {"conditions": [_COMPLETED]}})
        template = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
        owner = {
            "apiVersion": jobset["apiVersion"],
            "kind": "JobSet",
            **{k: jobset["metadata"][k] for k in ("name", "uid")},
        }
        metadata = template["metadata"] | {
            "name": member.name,
            "namespace": member.namespace,
            "ownerReferences": [owner],
        }
        await self._create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata,
                "spec": template["spec"] | {"schedulerName": "none"},
            }
        )
        state: Json = {"running": {}} if is_live else {"terminated": {"exitCode": 0}}
        await patch(self._api, member.path("Pod") + "/status", pod_status(member, state))


class Ranks:
    """Each run takes its steps at times of its own."""

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds, self._since, self._steps = step_seconds, time.monotonic(), 0.0
        self.polls = 0
        self.told: dict[tuple[str, int], float] = {}
        """When each step of each run was first in an answer."""
        progress = Progress(step=1, total_steps=10**6, activity="generating", reward=0.5, metrics=_METRICS)
        self._report = ProgressReport(attempt=1, idle_seconds=0, progress=progress).to_json()

    def _steps_at(self, now: float) -> float:
        return self._steps + (now - self._since) / self._step_seconds

    def pace(self, step_seconds: float) -> None:
        """With infinity they do no more work."""
        now = time.monotonic()
        self._step_seconds, self._since, self._steps = step_seconds, now, self._steps_at(now)

    async def answer(self, request: web.Request) -> web.Response:
        now, member = time.monotonic(), Member(_number_at(request.url.host or ""))
        step = int(self._steps_at(now) + member.number * 0.618 % 1) + 1
        self.polls += 1
        self.told.setdefault((member.name, step), now)
        report = self._report | {
            "idleSeconds": round(now - self._since, 1) if self._step_seconds == math.inf else 0,
            "progress": self._report["progress"] | {"step": step},
        }
        return web.Response(text=json.dumps(report), content_type="application/json")


def _number_at(address: str) -> int:
    return int(ip_network(address).network_address) - int(POD_NETWORK.network_address) - 1
