"""Starts the clean-up Job of a run that has been deleted."""

from dataclasses import dataclass
from typing import Protocol

from grpo_api.base import Json
from grpo_operator.cleanup.plan import STARTED_ANNOTATION
from grpo_operator.cluster import Key
from grpo_operator.views import Child

_AGAIN_SECONDS = 5.0


class CleanupCluster(Protocol):
    async def get_run(self, key: Key, *, fresh: bool) -> Json | None: ...

    def cleanup_jobs(self, key: Key) -> list[Child]:
        """Those of every run that has had this name."""

    async def children(self, namespace: str, uid: str) -> list[Child]:
        """They come from the API server."""

    async def patch(self, obj: Child, changes: Json) -> None: ...

    async def delete(self, obj: Child, grace_seconds: int | None = None) -> None: ...


@dataclass(frozen=True)
class CleanupReconciler:
    cluster: CleanupCluster

    async def _exists(self, key: Key, uid: str) -> bool:
        for fresh in (False, True):  # only the API server can tell that it has gone
            if (run := await self.cluster.get_run(key, fresh=fresh)) and run["metadata"]["uid"] == uid:
                return True
        return False

    async def reconcile(self, key: Key) -> float | None:
        delay = None
        for job in self.cluster.cleanup_jobs(key):
            uid = job.run_uid or ""
            if STARTED_ANNOTATION in job.annotations or await self._exists(key, uid):
                continue
            left = [
                child
                for child in await self.cluster.children(key.namespace, uid)
                if child.component not in ("cleanup", "storage")
            ]
            if any(child.kind != "Pod" and not child.owners for child in left):
                await self.cluster.delete(job)  # --cascade=orphan keeps what the run has made
            elif left:  # a trainer saves while it is being ended
                delay = _AGAIN_SECONDS
            else:
                started = {"annotations": {STARTED_ANNOTATION: "true"}}
                await self.cluster.patch(job, {"metadata": started, "spec": {"parallelism": 1}})
        return delay
