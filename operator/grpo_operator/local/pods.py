"""A pod as a group of processes."""

import uuid
from collections.abc import Sequence

from grpo_api.base import Json
from grpo_operator.local.machine import LOOPBACK
from grpo_operator.local.processes import Process

_SIDECAR_GRACE_SECONDS = 15


class LocalPod:
    def __init__(
        self, metadata: Json, port: Json, main: Process, sidecars: Sequence[Process], grace_seconds: int
    ) -> None:
        """`port` is the main container's, with the number that it has on this machine."""
        self._metadata = metadata | {"uid": str(uuid.uuid4())}
        self.port, self.main, self._sidecars = port, main, sidecars
        self.name, self._grace_seconds = metadata["name"], grace_seconds

    def stop(self, grace_seconds: int | None = None) -> None:
        seconds = self._grace_seconds if grace_seconds is None else grace_seconds
        self._metadata["deletionGracePeriodSeconds"] = seconds
        self.main.stop(seconds)

    @property
    def is_over(self) -> bool:
        if self.main.ended is None:
            return False
        for sidecar in self._sidecars:
            sidecar.stop(_SIDECAR_GRACE_SECONDS)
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
