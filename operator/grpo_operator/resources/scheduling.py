"""Hands a workload to a queue or a gang scheduler. The operator never edits it, so Kueue owns `suspend`."""

from grpo_api.base import Json
from grpo_api.lifecycle import Scheduling
from grpo_operator import naming
from grpo_operator.pod_state import Cause

_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
# Users can label only pods, and Kueue reads this one from their owner.
_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
# Volcano reads it from a pod's owner, and makes the PodGroup itself.
_GANG_ANNOTATION = "scheduling.volcano.sh/group-min-member"


def scheduled(workload: Json, scheduling: Scheduling, pods: int) -> Json:
    """Changes and returns a Job or a PyTorchJob that has just been built."""
    spec = workload["spec"]
    policy = spec.get("runPolicy", spec)
    templates = [owner["template"] for owner in spec.get("pytorchReplicaSpecs", {"": spec}).values()]
    asked = {
        _QUEUE_LABEL: scheduling.queue_name,
        _PRIORITY_LABEL: naming.label_of(templates[0], _PRIORITY_LABEL),
    }
    workload["metadata"]["labels"] = workload["metadata"]["labels"] | {k: v for k, v in asked.items() if v}
    if scheduling.queue_name:
        policy["suspend"] = True
    if scheduling.scheduler_name:
        for template in templates:
            template["spec"]["schedulerName"] = scheduling.scheduler_name
    if scheduling.gang and workload["kind"] == "PyTorchJob":
        policy["schedulingPolicy"] = {"minAvailable": pods}
    elif scheduling.gang:
        return naming.annotated(workload, _GANG_ANNOTATION, str(pods))
    return workload


def is_suspended(workload: Json) -> bool:
    spec = workload.get("spec", {})
    return bool(spec.get("runPolicy", spec).get("suspend"))


def queued(workload: Json) -> Cause:
    """Why a suspended workload waits. Kueue's webhook can also suspend one, and give it a default queue."""
    what = f"{workload['kind']} {workload['metadata']['name']}"
    if queue := naming.label_of(workload, _QUEUE_LABEL):
        return Cause("Queued", f"{what} waits for admission to {queue}.")
    return Cause("Queued", f"{what} is suspended, and is in no queue. Set spec.scheduling.queueName.")
