"""The volume with a copy of the weights for vLLM: in a pod with a sidecar, or at both ends of a pool."""

import math
from dataclasses import dataclass
from typing import Self

from kubernetes.utils.quantity import parse_quantity

from grpo_api.base import Json
from grpo_api.contract import PATCH_SHARE
from grpo_api.run import Run
from grpo_api.spec import GRPORunSpec
from grpo_operator.resources.pods import mount, volume

PATH = "/grpo/weights"
MOUNT = mount("weights", PATH)
# For buffers, the files' headers and the tokenizer, none of which preflight counts.
_MARGIN, _SPARE_BYTES = 1.1, 256 * 2**20


def is_needed(run: Run) -> bool:
    return isinstance(run.spec, GRPORunSpec) and run.spec.engine in ("Sidecar", "Pool")


def _measured_room(run: Run) -> int | None:
    # Once preflight is off, the status may still tell of a model that the spec no longer names.
    found = run.status.preflight if run.status and run.spec.preflight.enabled else None
    return math.ceil(found.model_bytes * _MARGIN) + _SPARE_BYTES if found and found.model_bytes else None


@dataclass(frozen=True)
class Volume:
    is_in_memory: bool
    requested_bytes: int
    limit_bytes: int | None

    @classmethod
    def of(cls, run: Run) -> Self:
        """That of a trainer's pod."""
        spec, room = run.spec, _measured_room(run)
        assert isinstance(spec, GRPORunSpec)
        if not spec.has_sidecar:
            return cls._on_disk((room or 0) * (1 + PATCH_SHARE))
        sidecar = spec.rollout.sidecar
        limit = spec.sidecar_weights_bytes if sidecar.weights_size else room
        return cls(sidecar.weights_medium == "Memory", limit or spec.sidecar_weights_bytes, limit)

    @classmethod
    def of_server(cls, run: Run) -> Self:
        return cls._on_disk(_measured_room(run) or 0)

    @classmethod
    def _on_disk(cls, size: float) -> Self:
        # Past a limit on disk the kubelet evicts the pod, which is worse than to use what is free.
        return cls(is_in_memory=False, requested_bytes=math.ceil(size), limit_bytes=None)

    def to_json(self) -> Json:
        medium = {"medium": "Memory"} if self.is_in_memory else {}
        limit = {"sizeLimit": str(self.limit_bytes)} if self.limit_bytes else {}
        return volume("weights", {"emptyDir": medium | limit})

    def added_to(self, resources: Json) -> Json:
        """A volume is charged to the container that writes it, and the scheduler does not count it."""
        if not self.requested_bytes:
            return resources
        key = "memory" if self.is_in_memory else "ephemeral-storage"
        result = dict(resources)
        for kind in [kind for kind, amounts in resources.items() if key in amounts] or ["requests"]:
            total = parse_quantity(resources[kind].get(key, 0)) + self.requested_bytes
            result[kind] = resources[kind] | {key: f"{math.ceil(total / 2**20)}Mi"}
        return result
