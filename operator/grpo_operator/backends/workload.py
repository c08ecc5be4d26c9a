"""All that is particular to a back end."""

from collections.abc import Callable
from typing import Protocol

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming

MASTER_PORT = 23456
# Peers may still be pulling a large image, or waiting for a node.
RENDEZVOUS_SECONDS = 3600

Template = Callable[[dict[str, str | Json]], Json]
"""Builds the training pod, given the variables by which torchrun finds its peers."""


class Workload(Protocol):
    success: str
    """Its controller's name for that condition."""
    needs: tuple[str, ...]
    """The kinds of what `build` gives beside the workload, under the attempt's name."""
    place: tuple[str, ...]
    """The fields of a pod that tell it from its peers, and are the same in each attempt."""

    def build(self, run: Run, attempt: int, template: Template) -> list[Json]:
        """What it needs, and last the workload itself, in the queue and the gang that the run asks for."""

    def leader_host(self, run: Run, attempt: int) -> str:
        """The name under which other pods find rank 0, on any port."""

    def node_rank(self, metadata: Json) -> int:
        """Of a pod. It is 0 for one of another back end."""

    def is_suspended(self, spec: Json) -> bool: ...


def from_field(path: str) -> Json:
    """The source of a variable that holds this field of its own pod."""
    return {"fieldRef": {"fieldPath": path}}


def child(run: Run, attempt: int, kind: str, name: str, spec: Json) -> Json:
    return naming.child(run, kind, name, naming.labels(run, "trainer", attempt), {"spec": spec})
