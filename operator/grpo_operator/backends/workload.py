"""All that is particular to a back end."""

from collections.abc import Callable
from typing import Protocol

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.views import Outcome

MASTER_PORT = 23456
# Peers may still be pulling a large image, or waiting for a node.
RENDEZVOUS_SECONDS = 3600

Template = Callable[[dict[str, str | Json]], Json]
"""Builds the training pod, given the variables by which torchrun finds its peers."""


class Workload(Protocol):
    place: tuple[str, ...]
    """The fields of a pod that tell it from its peers, and are the same in each attempt."""

    def build(self, run: Run, attempt: int, template: Template) -> list[Json]:
        """What it needs, and last the workload itself, in the queue and the gang that the run asks for."""

    def leader_host(self, run: Run, attempt: int) -> str:
        """The name under which other pods find rank 0, on any port."""

    def node_rank(self, metadata: Json) -> int:
        """Of a pod. It is 0 for one of another back end."""

    def is_suspended(self, spec: Json) -> bool: ...

    def outcome(self, status: Json) -> Outcome | None: ...


def child(run: Run, attempt: int, kind: str, name: str, spec: Json) -> Json:
    return naming.child(run, kind, name, naming.labels(run, "trainer", attempt), {"spec": spec})


def outcome_of(status: Json, success: str, *, have_pods_failed: bool) -> Outcome | None:
    """`success` is the back end's name for that condition."""
    held = {c["type"]: c.get("message", "") for c in status.get("conditions") or () if c["status"] == "True"}
    if "Failed" in held:
        return Outcome("PodsFailed" if have_pods_failed else "Failed", held["Failed"])
    return Outcome("Succeeded", held[success]) if success in held else None
