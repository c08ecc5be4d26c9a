"""Every pod that a run can have."""

from grpo_api.status import Checkpoint, Status
from grpo_operator import naming
from grpo_operator.plan import first_objects
from grpo_operator.resources import jobs
from grpo_operator.resources.preflight import job_objects
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task


def roles(workload):
    """What holds the template of each kind of its pods."""
    spec = workload["spec"]
    if workload["kind"] == "JobSet":
        spec = spec["replicatedJobs"][0]["template"]["spec"]
    return spec.get("pytorchReplicaSpecs") or {"trainer": spec}


def templates(run, backend="Job"):
    """By what each pod does."""
    settings, status = Settings(), Status(checkpoints=[Checkpoint(step=1, path="exports/step-000000001")])
    objects = first_objects(run, backend, settings)
    owners, names = {obj["kind"]: obj for obj in objects}, {"sandbox": "router", "pool": "server"}
    found = {
        names[obj["metadata"]["labels"][naming.COMPONENT_LABEL]]: obj["spec"]
        for obj in objects
        if obj["kind"] == "Deployment"
    }
    found |= roles(owners[backend])
    for part in ("hub", "check") if run.spec.hub.repo else ("check",):
        found[part] = job_objects(run, part, part, settings, ())[-1]["spec"]
    tasks = {f"benchmark-{at}": Task("bench", 1, at) for at in range(len(run.spec.benchmarks))}
    tasks |= {"publish": Task("push", 1)} if run.spec.hub.repo else {}
    tasks |= {"tidy": Task("tidy", 1)} if run.spec.has_side_jobs else {}
    for name, task in tasks.items():
        found[name] = jobs.objects(run, status, task, name, settings, is_on_one_node=False)[-1]["spec"]
    return {name.lower(): owner["template"] for name, owner in found.items()}


def containers(template):
    return [*template["spec"].get("initContainers", ()), *template["spec"]["containers"]]
