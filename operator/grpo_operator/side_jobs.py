"""Runs each task as a Job. A Job goes only once its outcome is in the stored status, so none runs twice."""

from collections.abc import Sequence
from datetime import timedelta

from grpo_api.object_storage import UNAVAILABLE
from grpo_api.reports import Result
from grpo_api.status import MAX_RETRIES, Retry, Status
from grpo_operator import causes, endings, ledger, naming, readiness, rescoring, tasks, training
from grpo_operator.causes import Cause
from grpo_operator.cluster import WebhookUnavailable
from grpo_operator.draft import Draft
from grpo_operator.endings import Cost, Ended
from grpo_operator.resources import jobs
from grpo_operator.status import changed
from grpo_operator.tasks import Lane, Task
from grpo_operator.views import Job, Pod

_MAX_BACKOFF_SECONDS = 600
_TIDY_START_SECONDS = 600
_MEMORY_FIELDS = {"publish": "spec.hub.publisher.resources", "benchmark": "spec.evaluation.resources"}


def advance(draft: Draft) -> None:
    _SideJobs(draft).advance()


def _retry_of(status: Status, task: Task) -> Retry | None:
    return next((retry for retry in status.retries if retry.task == task.key), None)


def _tries(status: Status, task: Task) -> int:
    retry = _retry_of(status, task)
    return retry.tries if retry else 0


def _without_retry(status: Status, task: Task) -> Status:
    return changed(status, retries=[retry for retry in status.retries if retry.task != task.key])


class _SideJobs:
    def __init__(self, draft: Draft) -> None:
        self._draft, self._spec = draft, draft.spec
        self._is_on_one_node = readiness.is_on_one_node(draft.run, draft.observed)
        self._held: list[Task] = []
        """Those that have a Job, running or not."""
        self._obstacles: dict[Task, Cause] = {}
        self._names: set[str] = set()
        """Of the Jobs that exist or are being made."""

    def advance(self) -> None:
        draft, spec = self._draft, self._spec
        for job in draft.observed.jobs("job"):
            self._follow(job)
        pending = self._reopen()
        draft.plan.status = ledger.admitted(ledger.ranked(draft.status, spec), spec)
        wanted = tasks.due(draft.status, spec)
        lanes: dict[Lane, int] = {"publish": 1, "benchmark": spec.evaluation.max_concurrent, "tidy": 1}
        for lane, slots in lanes.items():
            queue = [task for task in wanted if task.lane == lane]
            if not self._is_given_up(queue):
                pending += len(queue)
                self._fill(lane, slots, queue)
            self._report(lane, queue)
        draft.set(pending_jobs=pending)
        draft.delete(
            obj for obj in draft.observed.of("job") if obj.kind == "ConfigMap" and obj.name not in self._names
        )

    def _reopen(self) -> int:
        """Returns 1 if a benchmark is to run again once its last Job has gone, and else 0."""
        draft, generation = self._draft, self._draft.run.metadata.generation
        held = {(task.step, task.benchmark(self._spec).label) for task in self._held if task.kind == "bench"}
        draft.plan.status = rescoring.reopened(draft.status, generation, draft.now, held)
        if time := rescoring.next_time(draft.status):
            draft.is_past(time)
        return int(rescoring.reopened(draft.status, generation, draft.now, ()) != draft.status)

    def _must_yield(self, lane: Lane) -> bool:
        if lane == "benchmark" and self._spec.suspend:
            return True
        # A side Job on another node would keep the volume from the next attempt, or take its GPUs.
        return self._is_on_one_node and self._draft.status.phase in ("Pending", "Restarting")

    def _follow(self, job: Job) -> None:
        draft, name = self._draft, job.name
        task = Task.decode(job.annotations.get(jobs.TASK_ANNOTATION, ""))
        self._held.append(task)
        self._names.add(name)
        pod = draft.observed.pod_of(job)
        is_started = pod is not None and pod.container(jobs.CONTAINER).has_started
        field = _MEMORY_FIELDS.get(task.lane, "the namespace's default memory limit")
        outcome = endings.of_job(job, pod, jobs.CONTAINER, field) or (
            None if is_started else self._obstructed(job, pod, task)
        )
        if outcome is None:
            if self._must_yield(task.lane) or not (
                is_started or naming.is_current(draft.run, job.annotations)
            ):
                draft.delete([job])
            return
        before = draft.status
        if isinstance(outcome, Result):
            updated = tasks.with_result(before, task, outcome, self._spec, draft.now)
            if updated is None:
                outcome = Ended(Cause("Crashed", f"Job {name} ended with no result."), Cost.RETRY)
            else:
                draft.plan.status = _without_retry(updated, task)
        if isinstance(outcome, Ended) and name == jobs.name(draft.run, task, _tries(before, task)):
            self._note_failure(task, outcome)
        if draft.status == before:
            draft.delete([job])

    def _obstructed(self, job: Job, pod: Pod | None, task: Task) -> Ended | None:
        """Notes why a Job has not started. Once training is over, it cannot wait for ever."""
        draft, created = self._draft, job.start_time or job.creation_time
        # The condition stands from admission until the Job's controller has set the start time.
        is_queued = job.is_suspended or job.condition("Suspended")
        cause = causes.queued(job) if is_queued else causes.obstacle(pod) if pod else None
        if cause:
            self._obstacles[task] = cause
        elif draft.lacks_its_pod(job):
            self._obstacles[task] = causes.podless(job)
        ended = draft.status.training_end_time
        if ended is None or (cause and cause.reason == "Queued"):  # time in a queue is not held against it
            return None
        seconds = {
            "publish": max(self._spec.hub.retry_seconds, _TIDY_START_SECONDS * (cause is None)),
            "benchmark": self._spec.evaluation.start_timeout_seconds,
        }.get(task.lane, _TIDY_START_SECONDS)
        if not draft.is_past(max(ended, created) + timedelta(seconds=seconds)):
            return None
        silent = Cause("NotStarted", f"Job {job.name} did not start in {seconds} s.")
        return Ended(cause or silent, Cost.FATAL)

    def _note_failure(self, task: Task, ended: Ended) -> None:
        draft, last, counts = self._draft, _retry_of(self._draft.status, task), ended.cost is not Cost.FREE
        if task not in tasks.due(draft.status, self._spec):
            return
        failures = (last.failures if last else 0) + counts
        is_limited = counts and ended.cause.reason not in (WebhookUnavailable.reason, UNAVAILABLE)
        limit = 0 if tasks.has_ended_before(task, draft.status, self._spec) else self._spec.restarts.limit
        is_last = ended.cost is Cost.FATAL or (is_limited and failures > limit)
        generation = draft.run.metadata.generation
        if is_last and (
            status := tasks.abandoned(draft.status, task, ended.cause, self._spec, generation, draft.now)
        ):
            draft.plan.status = _without_retry(status, task)
            return
        backoff = self._spec.restarts.backoff(failures if counts else 0, longest_seconds=_MAX_BACKOFF_SECONDS)
        retry = Retry(
            task=task.key,
            tries=_tries(draft.status, task) + 1,
            failures=failures,
            reason=ended.cause.reason,
            message=tasks.brief(ended.cause.message),
            retry_time=draft.now + max(backoff, timedelta(seconds=counts)),
            observed_generation=generation,
        )
        draft.set(retries=[*_without_retry(draft.status, task).retries, retry][-MAX_RETRIES:])

    def _current_retry(self, task: Task) -> Retry | None:
        retry = _retry_of(self._draft.status, task)
        return retry if retry and retry.observed_generation == self._draft.run.metadata.generation else None

    def _is_given_up(self, queue: Sequence[Task]) -> bool:
        ended = self._draft.status.training_end_time
        retry = self._current_retry(queue[0]) if queue else None
        if ended is None or retry is None or not retry.failures or retry.reason == UNAVAILABLE:
            return False
        if queue[0].lane == "publish":
            return retry.retry_time > ended + timedelta(seconds=self._spec.hub.retry_seconds)
        return queue[0].kind == "tidy" and retry.failures > self._spec.restarts.limit

    def _fill(self, lane: Lane, slots: int, queue: Sequence[Task]) -> None:
        """A task that waits to be tried again keeps its slot, so that an outage costs few Jobs."""
        # From the stored status: a result must find its entry even if this pass's write is lost.
        draft, status = self._draft, self._draft.stored
        if self._must_yield(lane):
            return
        free = slots - sum(task.lane == lane for task in self._held)
        waiting = set(tasks.due(status, self._spec)) - set(self._held)
        ready = [t for t in queue if t in waiting and tasks.has_its_baseline(t, status, self._spec)]
        for task in ready[: max(free, 0)]:
            retry = self._current_retry(task)
            if (retry and not draft.is_past(retry.retry_time)) or (
                task.kind == "survey" and training.live_pods(draft)
            ):
                continue
            name = jobs.name(draft.run, task, _tries(status, task))
            left = draft.observed.find("ConfigMap", name)
            if refusal := draft.observed.refused_jobs.get(name):
                self._note_failure(task, Ended(refusal, Cost.RETRY))
            elif left is None:  # otherwise it may hold an older order, and goes first
                self._names.add(name)
                draft.plan.jobs.append(
                    jobs.objects(
                        draft.run, status, task, name, draft.settings, is_on_one_node=self._is_on_one_node
                    )
                )

    def _report(self, lane: Lane, queue: Sequence[Task]) -> None:
        draft, spec = self._draft, self._spec
        if lane == "publish" and spec.hub.repo:
            type_, busy, done = "Published", "Uploading", f"Every export so far is in {spec.hub.repo}."
            if spec.hub.publish == "BestAndLast":
                done = f"No upload is due. Only the best and the last go to {spec.hub.repo}, after training."
        elif lane == "benchmark" and spec.benchmarks:
            type_, busy, done = "Benchmarked", "Benchmarking", "Every checkpoint so far has its scores."
        else:
            return
        cause = Cause(busy, f"{len(queue)} to do.") if queue else Cause("UpToDate", done)
        if lane == "benchmark" and not queue and (count := draft.status.failed_benchmarks):
            errors = [r.error for entry in draft.status.checkpoints for r in entry.benchmarks if r.error]
            kept = sum(ledger.awaits_score(entry, spec) for entry in draft.status.checkpoints)
            again = "Any change to the spec, or the same `grpo run` again, tries them again."
            counts = f"{count} ended with no score" + f", and {kept} exports are kept for them" * bool(kept)
            cause = Cause("BenchmarkFailed", f"{counts}. {again} {''.join(errors[-1:])}")
        for task in reversed(queue):
            retry = _retry_of(draft.status, task)
            failure = Cause(retry.reason, retry.message) if retry and retry.failures else None
            if trouble := self._obstacles.get(task) or failure:
                cause = Cause(trouble.reason, f"{task.describe(spec)}: {trouble.message}")
        draft.condition(type_, cause.reason == "UpToDate", cause)
