"""Turns the API server's objects into views, once, as they arrive."""

import sys
from collections import Counter
from datetime import datetime
from typing import Any

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_operator.backends import WORKLOADS
from grpo_operator.views import Child, Claim, Condition, Container, Deployment, Exit, Job, Pod, Wait


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _common(obj: Json) -> dict[str, Any]:
    metadata, conditions = obj["metadata"], obj.get("status", {}).get("conditions") or ()
    annotations = metadata.get("annotations") or {}
    return {
        "kind": obj["kind"],
        "name": metadata["name"],
        "namespace": metadata.get("namespace", "default"),
        "uid": metadata.get("uid", ""),
        # Tens of thousands of children repeat the same few keys.
        "labels": {sys.intern(key): value for key, value in (metadata.get("labels") or {}).items()},
        "annotations": {key: value for key, value in annotations.items() if key.startswith(GROUP)},
        "owners": tuple(owner["uid"] for owner in metadata.get("ownerReferences") or ()),
        "deletion_deadline": _time(metadata.get("deletionTimestamp")),
        "conditions": tuple(
            Condition(c["type"], c["status"], c.get("reason", ""), c.get("message", "")) for c in conditions
        ),
    }


def _exit(state: Json) -> Exit | None:
    if (ended := state.get("terminated")) is None:
        return None
    time = _time(ended.get("finishedAt"))
    return Exit(ended.get("exitCode"), ended.get("reason", ""), ended.get("message", ""), time)


def _container(status: Json) -> Container:
    state = status.get("state", {})
    waiting = state.get("waiting")
    return Container(
        name=status["name"],
        image=status.get("image", ""),
        restarts=status.get("restartCount", 0),
        is_running="running" in state,
        waiting=None if waiting is None else Wait(waiting.get("reason", ""), waiting.get("message", "")),
        ended=_exit(state),
        ended_before=_exit(status.get("lastState", {})),
    )


def pod(obj: Json) -> Pod:
    spec, status, devices = obj.get("spec", {}), obj.get("status", {}), Counter[str]()
    for container in (*spec.get("initContainers", ()), *spec.get("containers", ())):
        limits = container.get("resources", {}).get("limits", {})
        devices.update({name: int(n) for name, n in limits.items() if "/" in name and str(n).isdecimal()})
    ports = (port for container in spec.get("containers", ()) for port in container.get("ports", ()))
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    return Pod(
        **_common(obj | {"kind": "Pod"}),
        node=spec.get("nodeName"),
        # Each workload marks its pods in its own way, and reads one that it has not marked as the first.
        node_rank=max(each.node_rank(obj["metadata"]) for each in WORKLOADS.values()),
        ip=status.get("podIP"),
        ports={port["name"]: port["containerPort"] for port in ports if "name" in port},
        devices=dict(devices),
        phase=status.get("phase", "Pending"),
        reason=status.get("reason", ""),
        message=status.get("message", ""),
        start_time=_time(status.get("startTime")),
        grace_seconds=obj["metadata"].get("deletionGracePeriodSeconds"),
        containers=tuple(map(_container, statuses)),
    )


def claim(obj: Json) -> Claim:
    is_bound = obj.get("status", {}).get("phase") == "Bound"
    return Claim(**_common(obj), access_modes=tuple(obj["spec"]["accessModes"]), is_bound=is_bound)


def view(obj: Json) -> Child:
    kind, status = obj["kind"], obj.get("status", {})
    if kind == "Pod":
        return pod(obj)
    if kind == "PersistentVolumeClaim":
        return claim(obj)
    if kind == "Deployment":
        return Deployment(**_common(obj), ready_replicas=status.get("readyReplicas", 0))
    if workload := WORKLOADS.get(kind):
        common, last_words = _common(obj), (("Failed", "True"), (workload.success, "True"))
        return Job(
            **common,
            creation_time=datetime.fromisoformat(obj["metadata"]["creationTimestamp"]),
            start_time=_time(status.get("startTime")),
            is_suspended=workload.is_suspended(obj["spec"]),
            outcome=next((c for c in common["conditions"] if (c.type, c.status) in last_words), None),
            has_failed_pods=bool(status.get("failed")),
        )
    return Child(**_common(obj))
