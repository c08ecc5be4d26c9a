"""A JobSet of one Indexed Job. Its controller makes that Job and the headless Service."""

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.backends import scheduling
from grpo_operator.backends.job import IndexedJob, indexed
from grpo_operator.backends.workload import Template, child

_ROLE = "node"
# JobSet's webhook wants <run>-<5>-a<attempt>-node-0-<index>-<5> to fit 63 characters.
_RUN_NAME_CHARS = 34


def _name(run: Run, attempt: int) -> str:
    return naming.attempt_name(run, attempt, _RUN_NAME_CHARS)


class JobSet(IndexedJob):
    """Its pods are a Job's, and it is suspended as one is."""

    success = "Completed"
    needs: tuple[str, ...] = ()

    def build(self, run: Run, attempt: int, template: Template) -> list[Json]:
        asked, job = run.spec.scheduling, indexed(run, template, self.leader_host(run, attempt))
        # Only the Job tells of a pod that has been lost, so the operator watches that too.
        labels = naming.labels(run, "node", attempt)
        own = {"metadata": {"labels": labels, **scheduling.gang(asked, job["parallelism"])}, "spec": job}
        # With no failurePolicy, the set fails when its Job does, and leaves that Job's pods as they ended.
        spec = {
            "network": {"enableDNSHostnames": True, "publishNotReadyAddresses": True},
            "replicatedJobs": [{"name": _ROLE, "replicas": 1, "template": own}],
            **scheduling.suspension(asked),
        }
        jobset = child(run, attempt, "JobSet", _name(run, attempt), spec)
        return [scheduling.queued(jobset, asked, job["template"])]

    def leader_host(self, run: Run, attempt: int) -> str:
        name = _name(run, attempt)
        return f"{name}-{_ROLE}-0-0.{name}"
