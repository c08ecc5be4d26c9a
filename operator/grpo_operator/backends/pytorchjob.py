"""A PyTorchJob of Kubeflow's training-operator 1.x, whose controller tells torchrun where its peers are."""

import copy

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.backends import scheduling
from grpo_operator.backends.workload import MASTER_PORT, RENDEZVOUS_SECONDS, Template, child
from grpo_operator.result_limit import with_result_limit

_ROLE, _INDEX = "training.kubeflow.org/replica-type", "training.kubeflow.org/replica-index"
# The master and the workers are two sets of pods to Kueue, which otherwise places each by itself.
_ONE_GROUP = {"kueue.x-k8s.io/podset-group-name": "trainers"}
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


def _awaiting(master: str, template: Json) -> Json:
    """The controller's own wait comes after this one, and fails a worker in 200 s, long before a master has
    pulled the GPU image."""
    worker = copy.deepcopy(template)
    main = template["spec"]["containers"][0]
    wait = {
        "name": "await-master",
        **{key: main[key] for key in ("image", "imagePullPolicy", "securityContext") if key in main},
        "command": ["python", "-c", _AWAIT_NAME, master, str(RENDEZVOUS_SECONDS)],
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
    success = "Succeeded"
    needs: tuple[str, ...] = ()
    place: tuple[str, ...] = (f"metadata.labels['{_ROLE}']", f"metadata.labels['{_INDEX}']")

    def build(self, run: Run, attempt: int, template: Template) -> list[Json]:
        workers, asked = run.spec.workers, run.spec.scheduling
        group = _ONE_GROUP if asked.topology and workers.nodes > 1 else {}
        master = scheduling.placed(template({}), asked, scheduling.topology(asked) | group)
        master["spec"]["containers"][0]["ports"].append(
            {"name": "pytorchjob-port", "containerPort": MASTER_PORT}
        )
        roles = {"Master": {"replicas": 1, "restartPolicy": "Never", "template": master}}
        if workers.nodes > 1:
            worker = _awaiting(self.leader_host(run, attempt), master)
            roles["Worker"] = {"replicas": workers.nodes - 1, "restartPolicy": "Never", "template": worker}
        gang = {"schedulingPolicy": {"minAvailable": workers.nodes}} if asked.gang else {}
        spec = {
            "nprocPerNode": str(workers.processes_per_node),
            # No backoffLimit: past it the controller deletes failed pods, and their cause with them.
            "runPolicy": {"cleanPodPolicy": "None", **scheduling.suspension(asked), **gang},
            "pytorchReplicaSpecs": roles,
        }
        job = child(run, attempt, "PyTorchJob", naming.attempt_name(run, attempt), spec)
        return [scheduling.queued(job, asked, master)]

    def leader_host(self, run: Run, attempt: int) -> str:
        return f"{naming.attempt_name(run, attempt)}-master-0"  # a headless Service of its controller

    def node_rank(self, metadata: Json) -> int:
        labels = metadata.get("labels") or {}
        index = labels.get(_INDEX, "")
        return int(index) + 1 if labels.get(_ROLE) == "worker" and index.isdecimal() else 0

    def is_suspended(self, spec: Json) -> bool:
        return bool(spec.get("runPolicy", {}).get("suspend"))
