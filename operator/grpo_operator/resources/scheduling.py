"""Hands a workload to a queue or a gang scheduler. The operator never edits it, so Kueue owns `suspend`."""

from grpo_api.base import Json
from grpo_api.lifecycle import Scheduling
from grpo_operator import naming

QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Volcano reads it from a pod's owner, and makes the PodGroup itself.
_GANG_ANNOTATION = "scheduling.volcano.sh/group-min-member"


def scheduled(workload: Json, scheduling: Scheduling, pods: int) -> Json:
    """Changes and returns a Job or a PyTorchJob that has just been built."""
    spec = workload["spec"]
    policy = spec.get("runPolicy", spec)
    if scheduling.queue_name:
        workload["metadata"]["labels"] = workload["metadata"]["labels"] | {QUEUE_LABEL: scheduling.queue_name}
        policy["suspend"] = True
    if scheduling.scheduler_name:
        for owner in spec.get("pytorchReplicaSpecs", {"": spec}).values():
            owner["template"]["spec"]["schedulerName"] = scheduling.scheduler_name
    if scheduling.gang and workload["kind"] == "PyTorchJob":
        policy["schedulingPolicy"] = {"minAvailable": pods}
    elif scheduling.gang:
        return naming.annotated(workload, _GANG_ANNOTATION, str(pods))
    return workload


def is_suspended(workload: Json) -> bool:
    spec = workload.get("spec", {})
    return bool(spec.get("runPolicy", spec).get("suspend"))
