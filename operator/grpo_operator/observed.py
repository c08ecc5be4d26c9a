"""What exists of a run at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from grpo_api.base import Json
from grpo_api.reports import ProgressReport
from grpo_operator.naming import COMPONENT_LABEL, Component, is_owned_by, label_of
from grpo_operator.pod_state import Cause, container_statuses


@dataclass(frozen=True)
class Observed:
    children: tuple[Json, ...] = ()
    """Every object that has the run's uid label, pods included."""
    claims: Mapping[str, Json] = field(default_factory=dict)
    """Those of the user's own claims in the spec that exist."""
    serves_pytorchjob: bool = False
    report: ProgressReport | None = None
    source: Json | None = None
    """The run that spec.model.fromRun names, until its export has been chosen."""
    rejection: Cause | None = None
    """Why the API server has just refused one of the children."""
    refused_jobs: Mapping[str, Cause] = field(default_factory=dict)
    """The same for side Jobs, by name."""
    newer_report: str | None = None
    """The refusal of a report whose format is newer than this operator."""

    def find(self, kind: str, name: str) -> Json | None:
        return next((c for c in self.children if c["kind"] == kind and c["metadata"]["name"] == name), None)

    def of(self, component: Component) -> list[Json]:
        return [child for child in self.children if label_of(child, COMPONENT_LABEL) == component]

    def pods(self, component: Component) -> list[Json]:
        return [child for child in self.of(component) if child["kind"] == "Pod"]

    def lacks_secret(self, name: str) -> bool:
        """Whether some container waits for that Secret."""
        statuses = (s for child in self.children if child["kind"] == "Pod" for s in container_statuses(child))
        messages = (status.get("state", {}).get("waiting", {}).get("message", "") for status in statuses)
        return any(f'secret "{name}" not found' in message for message in messages)

    def pod_of(self, job: Json) -> Json | None:
        return next((c for c in self.children if c["kind"] == "Pod" and is_owned_by(c, job)), None)
