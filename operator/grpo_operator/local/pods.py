"""A pod as a group of processes."""

import shutil
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from grpo_api.base import Json
from grpo_operator.local.machine import LOOPBACK, is_listening
from grpo_operator.local.processes import Process
from grpo_operator.local.restarts import Restarting

_SIDECAR_GRACE_SECONDS = 15

Container = Process | Restarting


class LocalPod:
    def __init__(
        self,
        metadata: Json,
        port: Json,
        main: Container,
        sidecars: Sequence[Container],
        spec: Json,
        home: Path,
    ) -> None:
        """`port` is the main container's, with the number that it has on this machine."""
        self._metadata = metadata | {"uid": str(uuid.uuid4())}
        self.port, self.main, self._sidecars, self._home = port, main, sidecars, home
        self.name, self._grace_seconds = metadata["name"], spec.get("terminationGracePeriodSeconds", 30)
        self._spec = spec | {"containers": [spec["containers"][0] | {"ports": [port]}]}
        self._start_time = datetime.now(UTC).isoformat()
        self._ready_after_restarts: int | None = None

    def stop(self, grace_seconds: int | None = None) -> None:
        seconds = self._grace_seconds if grace_seconds is None else grace_seconds
        self._metadata["deletionGracePeriodSeconds"] = seconds
        self.main.stop(seconds)

    def remove_volumes(self) -> None:
        """For a pod that is over. They may hold a copy of the model."""
        shutil.rmtree(self._home, ignore_errors=True)

    @property
    def is_over(self) -> bool:
        if self.main.ended is None:
            return False
        for sidecar in self._sidecars:
            sidecar.stop(_SIDECAR_GRACE_SECONDS)
        return all([sidecar.ended for sidecar in self._sidecars])  # noqa: C419 (each look may kill one)

    @property
    def has_been_ready(self) -> bool:
        return self._ready_after_restarts is not None

    def _is_ready(self, main: Json) -> bool:
        """Probes the port of a server until that process has answered once."""
        if not isinstance(self.main, Restarting) or "running" not in main["state"]:
            return False
        if self._ready_after_restarts != self.main.restarts and is_listening(self.port["containerPort"]):
            self._ready_after_restarts = self.main.restarts
        return self._ready_after_restarts == self.main.restarts

    def as_object(self) -> Json:
        ended, main = self.main.ended or {}, self.main.status()
        return {
            "kind": "Pod",
            "metadata": self._metadata,
            "spec": self._spec,
            "status": {
                "phase": ("Failed" if ended["exitCode"] else "Succeeded")
                if self.is_over and ended
                else "Running",
                "startTime": self._start_time,
                "podIP": LOOPBACK,
                "conditions": [{"type": "Ready", "status": str(self._is_ready(main))}],
                "containerStatuses": [main],
                "initContainerStatuses": [sidecar.status() for sidecar in self._sidecars],
            },
        }
