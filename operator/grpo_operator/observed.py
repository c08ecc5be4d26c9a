"""What exists of a run at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from grpo_api.base import Json
from grpo_api.envelope import Backend
from grpo_api.reports import ProgressReport
from grpo_api.status import Attempt
from grpo_operator.causes import Cause
from grpo_operator.naming import Component
from grpo_operator.views import Child, Claim, Deployment, Job, Pod

_View = TypeVar("_View", bound=Child)


@dataclass(frozen=True)
class Observed:
    children: tuple[Child, ...] = ()
    """Every object that has the run's uid label, pods included."""
    claims: Mapping[str, Claim] = field(default_factory=dict)
    """Those of the user's own claims in the spec that exist."""
    backends: Sequence[Backend] = ("Job",)
    """Those that the cluster serves."""
    report: ProgressReport | None = None
    source: Json | None = None
    """The run that spec.model.fromRun names, until its export has been chosen."""
    rejection: Cause | None = None
    """Why the API server has just refused one of the children."""
    refused_jobs: Mapping[str, Cause] = field(default_factory=dict)
    """The same for side Jobs, by name."""
    newer_report: str | None = None
    """The refusal of a report whose format is newer than this operator."""
    polled_runs: int = 0
    """How many runs the operator polls, this one included."""

    def find(self, kind: str, name: str) -> Child | None:
        return next((c for c in self.children if c.name == name and c.kind == kind), None)

    def _named(self, view: type[_View], kind: str, name: str) -> _View | None:
        return found if isinstance(found := self.find(kind, name), view) else None

    def job(self, name: str) -> Job | None:
        return self._named(Job, "Job", name)

    def workload(self, attempt: Attempt) -> Job | None:
        return self._named(Job, attempt.kind, attempt.name)

    def deployment(self, name: str) -> Deployment | None:
        return self._named(Deployment, "Deployment", name)

    def claim(self, name: str) -> Claim | None:
        return self.claims.get(name) or self._named(Claim, "PersistentVolumeClaim", name)

    def of(self, component: Component) -> list[Child]:
        return [child for child in self.children if child.component == component]

    def jobs(self, component: Component) -> list[Job]:
        return [child for child in self.of(component) if isinstance(child, Job)]

    def pods(self, component: Component | None = None) -> list[Pod]:
        return [c for c in self.children if isinstance(c, Pod) and component in (None, c.component)]

    def lacks_secret(self, name: str) -> bool:
        """Whether some container waits for that Secret."""
        waits = (container.waiting for pod in self.pods() for container in pod.containers)
        return any(wait and f'secret "{name}" not found' in wait.message for wait in waits)

    def has_failed_pods(self, workload: Job) -> bool:
        return any(
            job.has_failed_pods for job in (workload, *self.jobs("node")) if job.attempt == workload.attempt
        )

    def pod_of(self, job: Job) -> Pod | None:
        return next((pod for pod in self.pods() if job.uid in pod.owners), None)
