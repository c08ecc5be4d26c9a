"""An Indexed Job and a headless Service, which every cluster has."""

from grpo_api.base import Json
from grpo_api.lifecycle import Scheduling
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.backends import scheduling
from grpo_operator.backends.workload import MASTER_PORT, Template, child, from_field

JOB_INDEX = "batch.kubernetes.io/job-completion-index"
INDEX_FIELD = f"metadata.annotations['{JOB_INDEX}']"


def indexed(run: Run, template: Template, leader: str) -> Json:
    """The spec of a Job with one pod for each node."""
    nodes, asked = run.spec.workers.nodes, run.spec.scheduling
    pod = template(
        {
            "PET_NNODES": str(nodes),
            "PET_NODE_RANK": from_field(INDEX_FIELD),
            "PET_MASTER_ADDR": leader if nodes > 1 else "localhost",
            "PET_MASTER_PORT": str(MASTER_PORT),
        }
    )
    return {
        "completionMode": "Indexed",
        "completions": nodes,
        "parallelism": nodes,
        # With a plain backoffLimit, one failed pod has the others deleted, and the cause with them.
        "backoffLimitPerIndex": 0,
        "podReplacementPolicy": "Failed",
        "template": scheduling.placed(pod, asked, scheduling.topology(asked)),
    }


def scheduled(job: Json, asked: Scheduling) -> Json:
    """Any Job of a run, in the run's queue and its gang."""
    metadata = job["metadata"] | scheduling.gang(asked, job["spec"].get("parallelism", 1))
    spec = job["spec"] | scheduling.suspension(asked)
    return scheduling.queued(job | {"metadata": metadata, "spec": spec}, asked, spec["template"])


class IndexedJob:
    success = "Complete"
    needs: tuple[str, ...] = ("Service",)
    place: tuple[str, ...] = (INDEX_FIELD,)

    def build(self, run: Run, attempt: int, template: Template) -> list[Json]:
        name = naming.attempt_name(run, attempt)
        spec = indexed(run, template, self.leader_host(run, attempt))
        spec["template"]["spec"]["subdomain"] = name
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": naming.selector(run, "trainer", attempt),
        }
        job = child(run, attempt, "Job", name, spec)
        return [child(run, attempt, "Service", name, service), scheduled(job, run.spec.scheduling)]

    def leader_host(self, run: Run, attempt: int) -> str:
        name = naming.attempt_name(run, attempt)
        return f"{name}-0.{name}"

    def node_rank(self, metadata: Json) -> int:
        index = (metadata.get("annotations") or {}).get(JOB_INDEX, "")
        return int(index) if index.isdecimal() else 0

    def is_suspended(self, spec: Json) -> bool:
        return bool(spec.get("suspend"))
