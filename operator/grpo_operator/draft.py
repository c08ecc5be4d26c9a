"""A plan, and the draft of one that the planner's parts fill in."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_api.status import Phase, Status
from grpo_operator import naming
from grpo_operator.causes import Cause
from grpo_operator.observed import Observed
from grpo_operator.settings import Settings
from grpo_operator.status import changed, with_condition, without_eta
from grpo_operator.views import Child, Job, Pod

_POD_WAIT = timedelta(seconds=30)


@dataclass(frozen=True)
class Token:
    """A Secret with a random token, to create unless it exists. The operator cannot look."""

    secret: Callable[[Run, str], Json]
    holders: list[Child]
    """To delete if that made a new token, since they hold the old one."""


@dataclass
class Plan:
    """Carried out in this order: tokens, kill, delete, apply, create, jobs, status."""

    status: Status
    tokens: list[Token] = field(default_factory=list)
    delete: list[Child] = field(default_factory=list)
    kill: list[tuple[Pod, int]] = field(default_factory=list)
    """Pods to delete, each with the seconds of grace that it has left."""
    apply: list[Json] = field(default_factory=list)
    create: list[Json] = field(default_factory=list)
    jobs: list[list[Json]] = field(default_factory=list)
    """The objects of each side Job to create. One that is refused holds up nothing else."""
    wake_after_seconds: float | None = None

    @property
    def touches_children(self) -> bool:
        return bool(self.tokens or self.delete or self.kill or self.apply or self.create or self.jobs)


class Draft:
    def __init__(self, run: Run, observed: Observed, settings: Settings, now: datetime) -> None:
        self.run, self.spec, self.observed, self.settings, self.now = run, run.spec, observed, settings, now
        self.stored = run.status or Status()
        """The status before this pass. Only what is in it may be acted on in ways that cannot be undone."""
        self.plan = Plan(self.stored)

    @property
    def status(self) -> Status:
        return self.plan.status

    def set(self, **fields: object) -> None:
        self.plan.status = changed(self.status, **fields)

    def condition(self, type_: str, holds: bool | None, cause: Cause) -> None:
        generation = self.run.metadata.generation
        self.plan.status = with_condition(self.status, type_, holds, cause, generation, self.now)

    def drop_condition(self, type_: str) -> None:
        self.set(conditions=[c for c in self.status.conditions if c.type != type_])

    def enter(self, phase: Phase, cause: Cause) -> None:
        self.set(phase=phase)
        self.condition("Running", phase == "Running", cause)
        if phase != "Running":
            self.plan.status = without_eta(self.status)
        if phase not in ("Running", "Restarting"):
            self.drop_condition("Stalled")
        if self.status.is_final:
            self.condition(phase, True, cause)
            self.set(completion_time=self.now)

    def wake_after(self, seconds: float) -> None:
        self.plan.wake_after_seconds = min(seconds, self.plan.wake_after_seconds or seconds)

    def is_past(self, time: datetime) -> bool:
        """If not, the next pass comes by then."""
        if time > self.now:
            self.wake_after(max((time - self.now).total_seconds(), 1.0))
        return time <= self.now

    def lacks_its_pod(self, job: Job) -> bool:
        """Whether a Job has had the time to make its pod, and has made none."""
        since = job.start_time or job.creation_time
        return self.observed.pod_of(job) is None and self.is_past(since + _POD_WAIT)

    def missing(self, objects: Iterable[Json]) -> list[Json]:
        return [obj for obj in objects if not self.observed.find(obj["kind"], obj["metadata"]["name"])]

    def create_missing(self, objects: Iterable[Json]) -> None:
        self.plan.create += self.missing(objects)

    def apply_changed(self, objects: Iterable[Json]) -> None:
        """Takes objects that carry a hash of themselves."""
        for wanted in objects:
            found = self.observed.find(wanted["kind"], wanted["metadata"]["name"])
            known = found and found.annotations.get(naming.HASH_ANNOTATION)
            if known != naming.annotation_of(wanted, naming.HASH_ANNOTATION):
                self.plan.apply.append(wanted)

    def delete(self, objects: Iterable[Child]) -> None:
        # Pods go with their owner.
        self.plan.delete += [obj for obj in objects if obj.kind != "Pod" and not obj.is_deleting]
