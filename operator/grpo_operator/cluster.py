"""What a reconcile needs from wherever the run's objects live: Kubernetes, or this machine."""

from dataclasses import dataclass
from typing import Protocol

from grpo_api.base import Json
from grpo_api.run import GRPORun
from grpo_api.status import Status
from grpo_operator.observed import Observed
from grpo_operator.status import Event


@dataclass(frozen=True)
class Key:
    namespace: str
    name: str


class Rejected(Exception):
    """An object was refused for what it says, so that sending it again will not help soon."""


class Outdated(Exception):
    """The run changed during the pass."""


class Cluster(Protocol):
    """Reads with `fresh=False` may come from a cache, and so be late."""

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None: ...

    async def observe(self, run: GRPORun, *, fresh: bool) -> Observed: ...

    async def create(self, obj: Json) -> bool:
        """False if it existed already."""

    async def apply(self, obj: Json) -> None: ...

    async def delete(self, obj: Json, grace_seconds: int | None = None) -> None: ...

    async def write_status(self, run: Json, status: Status) -> None:
        """Raises Outdated unless `run` is still the newest version."""

    async def record(self, run: Json, event: Event) -> None: ...
