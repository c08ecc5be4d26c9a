"""The two workloads that can run an attempt's pods. Neither retries anything: the operator does."""

import copy
from typing import Protocol

from grpo_api.base import Json
from grpo_api.envelope import Backend
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources import pool, runtime, trainer
from grpo_operator.resources.pods import from_field, with_result_limit
from grpo_operator.resources.scheduling import scheduled
from grpo_operator.settings import Settings

MASTER_PORT = 23456
JOB_INDEX = "batch.kubernetes.io/job-completion-index"
# As a container's first process, it would ignore SIGTERM without a handler.
_AWAIT_NAME = """\
import signal, socket, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
name, deadline = sys.argv[1], time.monotonic() + int(sys.argv[2])
while True:
    try:
        socket.getaddrinfo(name, None)
        break
    except OSError as error:
        if time.monotonic() >= deadline:
            sys.exit(f"The pod {name} has not started: {error}")
        time.sleep(2)
"""


class Workload(Protocol):
    def build(self, run: Run, attempt: int, settings: Settings) -> list[Json]:
        """What it needs, and last the workload itself."""

    def node_rank(self, pod: Json) -> int: ...

    def leader_host(self, name: str) -> str:
        """The name under which other pods find rank 0 of the workload `name`, on any port."""


def _child(run: Run, attempt: int, kind: str, spec: Json) -> Json:
    labels = naming.labels(run, "trainer", attempt)
    return naming.child(run, kind, naming.attempt_name(run, attempt), labels, {"spec": spec})


class IndexedJob:
    def build(self, run: Run, attempt: int, settings: Settings) -> list[Json]:
        name, nodes = naming.attempt_name(run, attempt), run.spec.workers.nodes
        launch_env: dict[str, str | Json] = {
            "PET_NNODES": str(nodes),
            "PET_NODE_RANK": from_field(f"metadata.annotations['{JOB_INDEX}']"),
            "PET_MASTER_ADDR": self.leader_host(name) if nodes > 1 else "localhost",
            "PET_MASTER_PORT": str(MASTER_PORT),
        }
        template = trainer.pod_template(run, attempt, settings, launch_env)
        template["spec"]["subdomain"] = name
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": naming.selector(run, "trainer", attempt),
        }
        job = {
            "completionMode": "Indexed",
            "completions": nodes,
            "parallelism": nodes,
            # With a plain backoffLimit, one failed pod has the others deleted, and the cause with them.
            "backoffLimitPerIndex": 0,
            "podReplacementPolicy": "Failed",
            "template": template,
        }
        return [_child(run, attempt, "Service", service), _child(run, attempt, "Job", job)]

    def node_rank(self, pod: Json) -> int:
        return int(naming.annotation_of(pod, JOB_INDEX) or 0)

    def leader_host(self, name: str) -> str:
        return f"{name}-0.{name}"


def _awaiting(master: str, template: Json) -> Json:
    """The controller's own wait comes after this one, and fails a worker in 200 s, long before a master has
    pulled the GPU image."""
    worker = copy.deepcopy(template)
    main = template["spec"]["containers"][0]
    wait = {
        "name": "await-master",
        **{key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main},
        "command": ["python", "-c", _AWAIT_NAME, master, str(trainer.RENDEZVOUS_SECONDS)],
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        # The trainer's, which satisfy any quota that it does, and add nothing to the pod's request.
        "resources": {
            kind: {name: amounts[name] for name in ("cpu", "memory") if name in amounts}
            for kind, amounts in main.get("resources", {}).items()
        },
    }
    spec = worker["spec"]
    spec.setdefault("initContainers", []).append(copy.deepcopy(wait))
    # With the trainer itself, and the controller's wait.
    spec["containers"] = [with_result_limit(spec["containers"][0], len(spec["initContainers"]) + 2)]
    return worker


class PyTorchJob:
    def build(self, run: Run, attempt: int, settings: Settings) -> list[Json]:
        template = trainer.pod_template(run, attempt, settings, {})
        template["spec"]["containers"][0]["ports"].append(
            {"name": "pytorchjob-port", "containerPort": MASTER_PORT}
        )
        counts = {"Master": 1, "Worker": run.spec.workers.nodes - 1}
        master = self.leader_host(naming.attempt_name(run, attempt))
        templates = {"Master": template, "Worker": _awaiting(master, template)}
        spec = {
            "nprocPerNode": str(run.spec.workers.processes_per_node),
            # No backoffLimit: past it the controller deletes failed pods, and their cause with them.
            "runPolicy": {"cleanPodPolicy": "None"},
            "pytorchReplicaSpecs": {
                role: {"replicas": count, "restartPolicy": "Never", "template": templates[role]}
                for role, count in counts.items()
                if count
            },
        }
        return [_child(run, attempt, "PyTorchJob", spec)]

    def node_rank(self, pod: Json) -> int:
        is_worker = naming.label_of(pod, "training.kubeflow.org/replica-type") == "worker"
        return int(naming.label_of(pod, "training.kubeflow.org/replica-index") or 0) + is_worker

    def leader_host(self, name: str) -> str:
        return f"{name}-master-0"  # a headless Service of its controller


WORKLOADS: dict[Backend, Workload] = {"Job": IndexedJob(), "PyTorchJob": PyTorchJob()}


def attempt_objects(run: Run, attempt: int, backend: Backend, settings: Settings) -> list[Json]:
    spec = runtime.config_map(run, naming.attempt_name(run, attempt), naming.labels(run, "trainer", attempt))
    *others, workload = WORKLOADS[backend].build(run, attempt, settings)
    if pool.of(run):
        workload = pool.Terms.of_new_attempt(run, settings).put_on(workload)
    objects = [spec, *others, scheduled(workload, run.spec.scheduling, run.spec.workers.nodes)]
    return [naming.stamped(run, obj) for obj in objects]


def pool_deployment(run: Run, attempt: int, backend: Backend, terms: pool.Terms, settings: Settings) -> Json:
    leader = WORKLOADS[backend].leader_host(naming.attempt_name(run, attempt))
    return pool.deployment(run, attempt, leader, terms, settings)
