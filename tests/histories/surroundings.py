"""All but the operator: the workloads' controllers, Kueue, the garbage collector, kubelets and programs.

Each method of `Surroundings` yields the moves that it could make now, and a history chooses among them.
"""

from functools import partial

from controller.every_pod import roles
from grpo_api.benchmarks import Score
from grpo_api.reports import Failure, Inventory, ProgressReport, Publication, Result
from grpo_api.series import pack
from grpo_api.status import Progress
from grpo_operator import naming
from grpo_operator.backends import WORKLOADS
from grpo_operator.backends.job import JOB_INDEX
from grpo_operator.resources.jobs import TASK_ANNOTATION
from grpo_operator.tasks import Task
from histories.ranks import address
from histories.store import is_deleting, is_over, labels_of

_SUCCESS = {"Job": "Complete", "JobSet": "Completed", "PyTorchJob": "Succeeded"}
_QUEUE = "kueue.x-k8s.io/queue-name"
_EXPORTED = pack([1])


def component(obj):
    return labels_of(obj).get(naming.COMPONENT_LABEL)


def owner_uid(obj):
    return next((owner["uid"] for owner in obj["metadata"].get("ownerReferences", ())), None)


def _is_suspended(workload):
    return WORKLOADS[workload["kind"]].is_suspended(workload["spec"])


def _has_finished(workload):
    return "conditions" in workload.get("status", ())


def _places(workload):
    """The labels, annotations and main container of each of its pods."""
    for role, spec in roles(workload).items():
        template = spec["template"]
        for index in range(spec.get("replicas") or spec.get("parallelism", 1)):
            labels, annotations = template["metadata"]["labels"], {JOB_INDEX: str(index)}
            if workload["kind"] == "PyTorchJob":
                own = {"replica-type": role.lower(), "replica-index": str(index)}
                labels, annotations = labels | {f"training.kubeflow.org/{k}": v for k, v in own.items()}, {}
            yield labels, annotations, template["spec"]["containers"][0]


class Surroundings:
    def __init__(self, store, on_start):
        self._store, self._on_start = store, on_start
        self._counts = {}
        """Of the pods that each workload should have, by its uid, once it has made them."""
        self.lost = set()
        """The pods whose node has gone silent."""

    def _pods_of(self, owner):
        return [pod for pod in self._store.all("Pod") if owner_uid(pod) == owner["metadata"]["uid"]]

    def _set_status(self, obj, **status):
        self._store.put(obj | {"status": obj.get("status", {}) | status})

    def _suspend(self, workload, value):
        spec = workload["spec"]
        change = (
            {"runPolicy": spec["runPolicy"] | {"suspend": value}}
            if "runPolicy" in spec
            else {"suspend": value}
        )
        self._store.put(workload | {"spec": spec | change})

    def _make_pod(self, workload, labels, annotations, main):
        name = f"{workload['metadata']['name']}-{len(self._store.events['Pod'])}"
        metadata = {"name": name, "namespace": "team", "labels": labels, "annotations": annotations}
        metadata["ownerReferences"] = [{"uid": workload["metadata"]["uid"]}]
        spec = {"containers": [{"name": main["name"], "ports": main.get("ports", [])}]}
        status = {"phase": "Pending", "podIP": address(labels.get(naming.ATTEMPT_LABEL, 0))}
        self._store.create({"kind": "Pod", "metadata": metadata, "spec": spec, "status": status})

    def _make_pods(self, workload, pods):
        """Those that it lacks."""
        places = list(_places(workload))
        taken = [(labels_of(pod), pod["metadata"]["annotations"]) for pod in pods]
        self._counts[workload["metadata"]["uid"]] = len(places)
        for place in places:
            if place[:2] not in taken:
                self._make_pod(workload, *place)

    def _conclude(self, workload, has_failed):
        type_ = "Failed" if has_failed else _SUCCESS[workload["kind"]]
        self._set_status(workload, conditions=[{"type": type_, "status": "True"}])

    def _take_back(self, workload, pods):
        del self._counts[workload["metadata"]["uid"]]
        for pod in pods:
            if not is_over(pod):
                self._store.delete(pod)

    def _make_job(self, jobset):
        own, owner = jobset["spec"]["replicatedJobs"][0]["template"], jobset["metadata"]
        metadata = {
            "name": f"{owner['name']}-node-0",
            "namespace": "team",
            "ownerReferences": [{"uid": owner["uid"]}],
        }
        self._store.create(own | {"kind": "Job", "metadata": own["metadata"] | metadata})

    def _of_jobset(self, jobset):
        job = self._store.objects["Job"].get(f"{jobset['metadata']['name']}-node-0")
        if job is None:
            return None if _is_suspended(jobset) else partial(self._make_job, jobset)
        if owner_uid(job) != jobset["metadata"]["uid"]:
            return None
        if _has_finished(job):
            return partial(self._conclude, jobset, job["status"]["conditions"][0]["type"] == "Failed")
        return (
            partial(self._suspend, job, _is_suspended(jobset))
            if _is_suspended(job) != _is_suspended(jobset)
            else None
        )

    def _of_job(self, job):
        """Kubeflow's controller replaces a pod that is gone. A Job counts it as failed."""
        pods, count = self._pods_of(job), self._counts.get(job["metadata"]["uid"])
        has_failed = any(pod["status"]["phase"] == "Failed" for pod in pods)
        if _is_suspended(job):
            return partial(self._take_back, job, pods) if count else None
        if count is None:
            return None if any(map(is_deleting, pods)) else partial(self._make_pods, job, pods)
        if job["kind"] == "PyTorchJob" and has_failed:
            return partial(self._conclude, job, True)
        if job["kind"] == "PyTorchJob" and len(pods) < count:
            return partial(self._make_pods, job, pods)
        has_failed |= len(pods) < count
        if has_failed and "status" not in job:
            return partial(self._set_status, job, failed=1)
        return partial(self._conclude, job, has_failed) if all(map(is_over, pods)) else None

    def _controllers(self):
        for workload in self._store.all(*WORKLOADS):
            if _has_finished(workload):
                continue
            if move := (self._of_jobset if workload["kind"] == "JobSet" else self._of_job)(workload):
                yield move
            elif _is_suspended(workload) and _QUEUE in labels_of(workload):
                yield partial(self._suspend, workload, False)
        for deployment in self._store.all("Deployment"):
            if "status" not in deployment:
                yield partial(self._set_status, deployment, readyReplicas=1)

    def _garbage_collector(self):
        everything = self._store.all()
        uids = {None, *(obj["metadata"]["uid"] for obj in everything)}
        for obj in everything:
            if owner_uid(obj) not in uids and not is_deleting(obj):
                yield partial(self._store.delete, obj)

    def _set_state(self, pod, phase, state):
        main = {"name": pod["spec"]["containers"][0]["name"], "state": state}
        self._set_status(pod, phase=phase, containerStatuses=[main])

    def _start(self, pod):
        self._on_start(pod)
        self._set_state(pod, "Running", {"running": {}})

    def _end(self, pod, result):
        code = int(result is None or result.failure is not None)
        message = result.encode().decode() if result else "Segmentation fault"
        ended = {"exitCode": code, "message": message, "finishedAt": self._store.now.isoformat()}
        self._set_state(pod, "Failed" if code else "Succeeded", {"terminated": ended})

    def _fail(self, pod, reason):
        failure = Failure(reason=reason, message="", is_retryable=True, rank=0, time=self._store.now)
        self._end(pod, Result(failure=failure))

    def _result(self, pod, owner):
        if component(pod) == "trainer":
            attempt, progress = (
                int(labels_of(pod)[naming.ATTEMPT_LABEL]),
                Progress(step=1, total_steps=1, activity="updating"),
            )
            return Result(
                report=ProgressReport(
                    attempt=attempt, idle_seconds=0, progress=progress, exports=[1], exported=_EXPORTED
                )
            )
        if component(pod) == "preflight":
            return Result(checks=[])
        lane = Task.decode(owner["metadata"]["annotations"][TASK_ANNOTATION]).lane
        if lane == "benchmark":
            return Result(score=Score(score=0.5, stderr=0.1, problems=9))
        if lane == "publish":
            return Result(
                publication=Publication(repo="org/model", revision="v1", commit="c", has_scores=True)
            )
        return Result(inventory=Inventory(exported=_EXPORTED, removed_through=0, spared=[]))

    def _finish(self, pods, owner):
        for pod in pods:
            self._end(pod, self._result(pod, owner))

    def _running(self):
        pods = self._store.all("Pod")
        return [
            p for p in pods if p["status"]["phase"] == "Running" and p["metadata"]["uid"] not in self.lost
        ]

    def _kubelets(self):
        for pod in self._store.all("Pod"):
            if pod["status"]["phase"] == "Pending":
                yield partial(self._start, pod)
            elif is_deleting(pod) and pod["metadata"]["uid"] not in self.lost:
                yield (
                    partial(self._store.delete, pod, 0)
                    if is_over(pod)
                    else partial(self._fail, pod, "Terminated")
                )

    def upkeep(self):
        return [*self._controllers(), *self._garbage_collector(), *self._kubelets()]

    def work(self):
        """Programs end well once all their peers run."""
        running = [pod for pod in self._running() if not is_deleting(pod)]
        for owner in self._store.all(*WORKLOADS):
            pods = [pod for pod in running if owner_uid(pod) == owner["metadata"]["uid"]]
            if pods and len(pods) == self._counts.get(owner["metadata"]["uid"]):
                yield partial(self._finish, pods, owner)

    def _lose_node(self, pod):
        """The node controller marks its pods, and deletes them. No kubelet confirms that."""
        self.lost.add(pod["metadata"]["uid"])
        conditions = [{"type": "DisruptionTarget", "status": "True", "reason": "DeletionByTaintManager"}]
        self._store.delete(self._store.put(pod | {"status": pod["status"] | {"conditions": conditions}}))

    def faults(self):
        for pod in self._running():
            yield partial(self._end, pod, None)
            yield partial(self._fail, pod, "Crashed")
            yield partial(self._lose_node, pod)
            yield partial(self._store.delete, pod)
            yield partial(self._store.delete, pod, 0)
        for workload in self._store.all(*WORKLOADS):
            if component(workload) != "node":
                yield partial(self._store.delete, workload)
            if _QUEUE in labels_of(workload) and not _has_finished(workload):
                yield partial(self._suspend, workload, True)
        if others := self._store.all("ConfigMap", "Service", "Deployment", "NetworkPolicy"):
            yield partial(self._store.delete, others[len(self._store.events["Pod"]) % len(others)])
