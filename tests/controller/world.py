"""The objects of one run as values, changed by plans and by what a kubelet would report."""

from datetime import UTC, datetime, timedelta

from controller.every_pod import roles
from grpo_api.reports import Failure, ProgressReport, Result
from grpo_api.series import pack
from grpo_api.status import Progress
from grpo_operator import naming, parsing
from grpo_operator.backends.job import JOB_INDEX
from grpo_operator.observed import Observed
from grpo_operator.plan import plan
from grpo_operator.settings import Settings
from support.runs import make_run

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
UNCHECKED = {"preflight": {"enabled": False}}


class World:
    def __init__(self, *, claims=None, backends=("Job",), **spec):
        self.run, self.now = make_run(**UNCHECKED | spec), NOON
        self.objects, self.report, self.source = [], None, None
        self.claims, self.backends = claims or {}, backends
        self.created, self.killed, self.settings = [], [], Settings()

    @property
    def status(self):
        return self.run.status

    @property
    def reason(self):
        return self.status.condition("Running").reason

    def of(self, kind, component=None):
        return [
            obj
            for obj in self.objects
            if obj["kind"] == kind and component in (None, obj["metadata"]["labels"][naming.COMPONENT_LABEL])
        ]

    def observed(self, **fields):
        claims = {
            name: parsing.claim(
                {"kind": "PersistentVolumeClaim", **claim, "metadata": {"name": name} | claim["metadata"]}
            )
            for name, claim in self.claims.items()
        }
        children = tuple(map(parsing.view, self.objects))
        return Observed(children, claims, self.backends, self.report, self.source, **fields)

    def behind(self, view):
        """The object of which that is a view."""
        return next((obj for obj in self.objects if _identity(obj) == (view.kind, view.name)), None)

    def plan(self):
        return plan(self.run, self.observed(), self.settings, now=self.now)

    def step(self, *, writes_status=True):
        planned = self.plan()
        killed = [(self.behind(pod), grace) for pod, grace in planned.kill]
        for obj in filter(None, map(self.behind, planned.delete)):
            self.remove(obj)
        for pod, grace in killed:
            self.killed.append((pod["metadata"]["name"], grace))
            pod["metadata"]["deletionGracePeriodSeconds"] = grace
            if grace == 0:
                self.remove(pod)
        for obj in (*planned.apply, *planned.create, *(obj for group in planned.jobs for obj in group)):
            obj["metadata"] |= {"uid": f"uid-{len(self.created)}", "creationTimestamp": self.now.isoformat()}
            self.objects = [old for old in self.objects if _identity(old) != _identity(obj)] + [obj]
            self.created.append(_identity(obj))
        if writes_status:
            self.run = self.run.model_copy(update={"status": planned.status})
        return planned

    def settle(self):
        for _ in range(20):
            before = self.status
            if not self.step().touches_children and self.status == before:
                return self
        raise AssertionError("the plan never settles")

    def wait(self, seconds):
        self.now += timedelta(seconds=seconds)
        return self.settle()

    def edit(self, **spec):
        metadata = self.run.metadata.model_copy(update={"generation": self.run.metadata.generation + 1})
        self.run = self.run.model_copy(
            update={"spec": make_run(**UNCHECKED | spec).spec, "metadata": metadata}
        )

    def remove(self, obj):
        self.objects = [other for other in self.objects if other is not obj and other.get("owner") is not obj]

    def start_pods(self, job=None):
        """Plays the Job controller and the kubelet."""
        job = job or [*self.of("JobSet"), *self.of("Job", "trainer")][0]
        (spec,) = roles(job).values()
        template = spec["template"]
        job["spec"].pop("suspend", None)
        pods = [
            {
                "kind": "Pod",
                "owner": job,
                "metadata": {
                    "name": f"{job['metadata']['name']}-{index}",
                    "labels": template["metadata"]["labels"],
                    "annotations": {JOB_INDEX: str(index)},
                    "ownerReferences": [{"uid": job["metadata"]["uid"]}],
                },
                "status": {
                    "phase": "Running",
                    "containerStatuses": [
                        {"name": template["spec"]["containers"][0]["name"], "state": {"running": {}}}
                    ],
                },
            }
            for index in range(spec.get("parallelism", 1))
        ]
        self.objects += pods
        return pods

    def start(self):
        pods = self.settle().start_pods()
        self.settle()
        return pods

    def progress(self, step, total=10, exports=(), idle=0, findings=(), **fields):
        progress = Progress(step=step, total_steps=total, **{"activity": "updating"} | fields)
        self.report = ProgressReport(
            attempt=self.status.attempt.number,
            idle_seconds=idle,
            findings=list(findings),
            progress=progress,
            exports=list(exports)[-64:],
            exported=pack(exports),
        )
        return self.report

    def end(self, pod, code, message="", **fields):
        ended = {"exitCode": code, "message": message, "finishedAt": self.now.isoformat(), **fields}
        pod["status"]["phase"] = "Failed" if code else "Succeeded"
        pod["status"]["containerStatuses"][0]["state"] = {"terminated": ended}

    def fail(self, pod, reason="Crashed", *, is_retryable=True, rank=0):
        failure = Failure(
            reason=reason, message="it broke", is_retryable=is_retryable, rank=rank, time=self.now
        )
        self.end(pod, 1, Result(failure=failure).encode().decode())

    def finish(self, pods, exports=(10,)):
        report, self.report = self.progress(10, exports=exports), None
        for pod in pods:
            self.end(pod, 0, Result(report=report).encode().decode())
        done = "Completed" if pods[0]["owner"]["kind"] == "JobSet" else "Complete"
        pods[0]["owner"]["status"] = {"conditions": [{"type": done, "status": "True"}]}


def _identity(obj):
    return obj["kind"], obj["metadata"]["name"]
