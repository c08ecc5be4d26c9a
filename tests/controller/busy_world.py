"""A run that trains, with its side Jobs, its volume and the Hub played as values."""

from collections import Counter

from controller.world import World
from grpo_api.benchmarks import Score
from grpo_api.reports import Inventory, Publication, PublishOrder, Result
from grpo_api.series import pack
from grpo_operator.resources.jobs import TASK_ANNOTATION
from grpo_operator.tasks import Task

HUB = {"repo": "org/model", "revision": "v1", "secretName": "hf"}
MATH = [{"name": "math_500"}]


class Busy(World):
    """Also plays the side Jobs' processes, the volume and the Hub."""

    def __init__(self, scores=lambda step: 0.5, margin=0.1, **spec):
        super().__init__(**{"checkpoints": {"keep": 1}} | spec)
        self.scores, self.margin = scores, margin
        self.exports, self.on_volume, self.orders, self.done = [], set(), [], Counter()
        self.is_hub_down, self.is_broken = False, lambda task: False
        self.similarity = None
        self.trainers = self.start()
        self.progress(0, 10**6)

    def save(self, *steps):
        self.exports += steps
        self.on_volume |= set(steps)
        self.progress(steps[-1], 10**6, exports=self.exports)
        return self

    def complete(self):
        self.finish(self.trainers, self.exports)
        return self

    def jobs(self, kind=None):
        started = {id(pod["owner"]) for pod in self.of("Pod")}
        found = {Task.decode(j["metadata"]["annotations"][TASK_ANNOTATION]): j for j in self.of("Job", "job")}
        return {
            task: job for task, job in found.items() if kind in (None, task.kind) and id(job) not in started
        }

    def work(self, task, job):
        (pod,) = self.start_pods(job)
        if task.lane == "publish" and self.is_hub_down:
            self.fail(pod, "HubUnavailable", is_retryable=False)
            return
        if task.kind == "bench" and self.is_broken(task):
            self.fail(pod, "DatasetNotFound", is_retryable=False)
            return
        # A benchmark that has its results needs no export.
        if task.kind in ("push", "bench", "final") and task.step and not self.done[task]:
            assert task.step in self.on_volume, f"{task} has lost its export"
        self.done[task] += 1
        self.end(pod, 0, self._result(task, job).encode().decode())

    def _baselines(self, score):
        return self.similarity and [
            {"name": name, "score": its, "gain": score - its}
            | {"gain_low": score - its - self.margin, "gain_high": score - its + self.margin}
            for name, its in self.similarity.items()
        ]

    def _result(self, task, job):
        if task.kind == "bench":
            gain = self.scores(task.step) - self.scores(0)
            paired = {"gain": gain, "gain_low": gain - self.margin, "gain_high": gain + self.margin}
            has_start = task.step and self.done[Task("bench", 0, task.index)]
            figures = (paired if has_start else {}) | {"baselines": self._baselines(self.scores(task.step))}
            return Result(score=Score(score=self.scores(task.step), stderr=0.01, problems=9, **figures))
        if task.lane == "publish":
            (files,) = (
                c["data"] for c in self.of("ConfigMap") if c["metadata"]["name"] == job["metadata"]["name"]
            )
            self.orders.append(order := PublishOrder.model_validate_json(files["order.json"]))
            place = {"repo": order.repo, "revision": order.revision, "commit": f"commit-{len(self.orders)}"}
            return Result(publication=Publication(**place, has_scores=order.scores is not None))
        through, _, *spared = job["spec"]["template"]["spec"]["containers"][0]["command"][3:]
        through, spared = int(through.split("=")[1]), [*map(int, spared)]
        self.on_volume = {step for step in self.on_volume if step > through or step in spared}
        return Result(
            inventory=Inventory(exported=pack(self.exports), removed_through=through, spared=spared)
        )

    def drain(self, kind=None):
        while jobs := self.settle().jobs(kind):
            for task, job in jobs.items():
                self.work(task, job)
        return self

    def pod_of(self, kind):
        return next(iter(self.settle().jobs(kind).values()))["spec"]["template"]["spec"]
