"""A pod as a group of processes."""

import uuid
from collections.abc import Sequence

from grpo_api.base import Json
from grpo_operator.local.machine import LOOPBACK
from grpo_operator.local.processes import Process

_GRACE_SECONDS = 35  # torchrun gives its ranks 30, and then kills them


class LocalPod:
    def __init__(self, metadata: Json, port: Json, main: Process, sidecars: Sequence[Process]) -> None:
        """`port` is the main container's, with the number that it has on this machine."""
        self._metadata = metadata | {"uid": str(uuid.uuid4())}
        self.port, self.main, self._sidecars = port, main, sidecars

    def stop(self) -> None:
        self.main.stop(_GRACE_SECONDS)

    @property
    def is_over(self) -> bool:
        if self.main.ended is None:
            return False
        for sidecar in self._sidecars:
            sidecar.stop(_GRACE_SECONDS)
        return all([sidecar.ended for sidecar in self._sidecars])  # noqa: C419 (each look may kill one)

    def as_object(self) -> Json:
        ended = self.main.ended or {}
        return {
            "kind": "Pod",
            "metadata": self._metadata,
            "spec": {"containers": [{"ports": [self.port]}]},
            "status": {
                "phase": ("Failed" if ended["exitCode"] else "Succeeded")
                if self.is_over and ended
                else "Running",
                "podIP": LOOPBACK,
                "containerStatuses": [self.main.status()],
                "initContainerStatuses": [sidecar.status() for sidecar in self._sidecars],
            },
        }
