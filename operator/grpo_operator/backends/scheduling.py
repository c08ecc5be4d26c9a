"""Hands a workload to Kueue or Volcano. The operator never edits it, so Kueue owns `suspend`."""

from grpo_api.base import Json
from grpo_api.lifecycle import Scheduling

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Users can label only pods, and Kueue reads this one from their workload.
_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
_TOPOLOGY = "kueue.x-k8s.io/podset-{}-topology"
_GANG_ANNOTATION = "scheduling.volcano.sh/group-min-member"


def placed(template: Json, scheduling: Scheduling, more: dict[str, str] | None = None) -> Json:
    """A pod's template with the run's scheduler, and with `more` annotations."""
    named = {"schedulerName": scheduling.scheduler_name} if scheduling.scheduler_name else {}
    metadata = template["metadata"] | {"annotations": template["metadata"]["annotations"] | (more or {})}
    return {"metadata": metadata, "spec": template["spec"] | named}


def topology(scheduling: Scheduling) -> dict[str, str]:
    """The annotations of training pods that are to be near each other."""
    asked = scheduling.topology
    return {_TOPOLOGY.format(asked.mode.lower()): asked.level} if asked else {}


def gang(scheduling: Scheduling, pods: int) -> Json:
    """For a Job's metadata. Volcano reads it from a pod's own Job, and makes the PodGroup itself."""
    return {"annotations": {_GANG_ANNOTATION: str(pods)}} if scheduling.gang else {}


def suspension(scheduling: Scheduling) -> Json:
    return {"suspend": True} if scheduling.queue_name else {}


def queued(workload: Json, scheduling: Scheduling, template: Json) -> Json:
    """The workload with the labels that Kueue reads."""
    asked = {
        QUEUE_LABEL: scheduling.queue_name,
        _PRIORITY_LABEL: template["metadata"]["labels"].get(_PRIORITY_LABEL),
    }
    labels = workload["metadata"]["labels"] | {key: value for key, value in asked.items() if value}
    return workload | {"metadata": workload["metadata"] | {"labels": labels}}
