"""What the planner may know of a run's children. `parsing` makes these from the API server's objects."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from grpo_operator.naming import ATTEMPT_LABEL, COMPONENT_LABEL, UID_LABEL


@dataclass(frozen=True, slots=True)
class Condition:
    type: str
    status: str
    reason: str = ""
    message: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Child:
    kind: str
    name: str
    namespace: str
    uid: str
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    owners: tuple[str, ...] = ()
    """Their uids."""
    deletion_deadline: datetime | None = None
    """Set once it is being deleted. For a pod it is the end of the grace period."""
    conditions: tuple[Condition, ...] = ()

    @property
    def run_uid(self) -> str | None:
        return self.labels.get(UID_LABEL)

    @property
    def component(self) -> str | None:
        return self.labels.get(COMPONENT_LABEL)

    @property
    def attempt(self) -> int:
        """0 for an object that belongs to no attempt."""
        value = self.labels.get(ATTEMPT_LABEL, "")
        return int(value) if value.isdecimal() else 0

    @property
    def is_deleting(self) -> bool:
        return self.deletion_deadline is not None

    def condition(self, type_: str, status: str = "True") -> Condition | None:
        return next((c for c in self.conditions if c.type == type_ and c.status == status), None)


@dataclass(frozen=True, slots=True)
class Exit:
    """How a container ended."""

    code: int | None
    reason: str
    message: str
    time: datetime | None


@dataclass(frozen=True, slots=True)
class Wait:
    """Why a container does not run."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Container:
    name: str
    image: str = ""
    restarts: int = 0
    is_running: bool = False
    waiting: Wait | None = None
    ended: Exit | None = None
    ended_before: Exit | None = None
    """Before the kubelet's last restart of it."""

    @property
    def has_started(self) -> bool:
        return self.is_running or self.ended is not None

    @property
    def last_exit(self) -> Exit | None:
        return self.ended or self.ended_before


@dataclass(frozen=True, slots=True, kw_only=True)
class Pod(Child):
    node: str | None
    node_rank: int
    """Its place among the pods of its workload."""
    ip: str | None
    ports: Mapping[str, int]
    """The named ones of its main containers."""
    devices: Mapping[str, int]
    """Its containers' limits on extended resources, such as GPUs, added up."""
    phase: str
    reason: str
    message: str
    start_time: datetime | None
    grace_seconds: int | None
    """Set once it is being deleted."""
    containers: tuple[Container, ...]
    """Those of which the kubelet has told, sidecars first."""

    def container(self, name: str) -> Container:
        return next((each for each in self.containers if each.name == name), None) or Container(name)

    @property
    def is_placed(self) -> bool:
        return bool(self.condition("PodScheduled") or self.containers)

    @property
    def is_over(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def end_time(self) -> datetime | None:
        """When it gave its node back, if it has had one and is over."""
        if not (self.is_over and self.start_time):
            return None
        return max([self.start_time, *(c.ended.time for c in self.containers if c.ended and c.ended.time)])

    @property
    def deletion_request_time(self) -> datetime | None:
        deadline = self.deletion_deadline
        return deadline and deadline - timedelta(seconds=self.grace_seconds or 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Job(Child):
    """A Job, a JobSet or a PyTorchJob."""

    creation_time: datetime
    start_time: datetime | None
    is_suspended: bool
    outcome: Condition | None
    """Its controller's word, once it has finished: `Failed`, or its own for success."""
    has_failed_pods: bool
    """Only a Job says so. It counts one that was deleted, and makes no other in its place."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Deployment(Child):
    ready_replicas: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Claim(Child):
    access_modes: tuple[str, ...]
    is_bound: bool

    @property
    def is_shared(self) -> bool:
        return "ReadWriteMany" in self.access_modes
