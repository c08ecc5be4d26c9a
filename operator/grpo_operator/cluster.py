"""What a reconcile needs from wherever the run's objects live: Kubernetes, or this machine."""

from dataclasses import dataclass
from typing import Protocol

from grpo_api.base import Document, Json
from grpo_api.run import Run
from grpo_api.sweep import GRPOSweep
from grpo_operator.naming import Component
from grpo_operator.observed import Observed
from grpo_operator.status import Event
from grpo_operator.views import Child, Pod

REJECTED_RETRY_SECONDS = 15.0
RECHECK_SECONDS = 30.0
"""After a pass that got ahead of the cache. No watch tells of what came and went while it was closed."""
FRESH_PASSES_AT_ONCE = 16
"""Apart from the others, so that when many runs crash at once the rest still show their progress."""


@dataclass(frozen=True)
class Key:
    namespace: str
    name: str
    kind: str = "GRPORun"


class Rejected(Exception):
    """An object was refused for what it says, so that sending it again will not help soon."""

    reason = "Rejected"


class WebhookUnavailable(Rejected):
    """An admission webhook did not answer, which is no fault of the object."""

    reason = "WebhookUnavailable"


class Outdated(Exception):
    """The run changed during the pass."""


class NeedsFreshView(Exception):
    """A plan that was made from the cache could do harm if the cache is late."""


class Store(Protocol):
    """Reads with `fresh=False` may come from a cache, and so be late."""

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        """A run, or a sweep."""

    async def create(self, obj: Json) -> bool:
        """False if it existed already."""

    async def write_status(self, run: Json, status: Document) -> None:
        """Raises Outdated unless `run` is still the newest version."""

    async def record(self, run: Json, event: Event) -> None: ...


class Cluster(Store, Protocol):
    async def observe(self, run: Run, *, fresh: bool) -> Observed: ...

    async def pods(self, key: Key, component: Component) -> list[Pod]:
        """They may come from a cache. Only this shows session pods, and `observe` does not."""

    async def apply(self, obj: Json) -> None: ...

    async def delete(self, obj: Child, grace_seconds: int | None = None) -> None: ...


class SweepCluster(Store, Protocol):
    async def runs_of(self, sweep: GRPOSweep, *, fresh: bool) -> list[Json]: ...

    async def patch(self, obj: Child, changes: Json) -> None:
        """Takes a merge patch. Raises Outdated if `obj` is gone."""
