"""The work beside training that a run's status calls for: uploads, benchmarks, and tidying the volume."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal, Self, cast

from grpo_api.base import Document, Json
from grpo_api.benchmarks import BenchmarkBase, Score
from grpo_api.contract import step_revision
from grpo_api.gains import verdict_of
from grpo_api.reports import PublishOrder, Result
from grpo_api.run_spec import RunSpec
from grpo_api.status import MAX_BRIEF_CHARS, BenchmarkResult, Release, Status
from grpo_operator import ledger, rescoring
from grpo_operator.causes import Cause
from grpo_operator.status import changed

Kind = Literal["push", "card", "final", "bench", "tidy", "survey"]
Lane = Literal["publish", "benchmark", "tidy"]
_LANES: dict[Kind, Lane] = {
    "push": "publish",
    "card": "publish",
    "final": "publish",
    "bench": "benchmark",
    "tidy": "tidy",
    "survey": "tidy",
}


@dataclass(frozen=True)
class Task:
    kind: Kind
    step: int = 0
    index: int = 0
    """In spec.benchmarks."""

    @property
    def lane(self) -> Lane:
        return _LANES[self.kind]

    @property
    def key(self) -> str:
        """Part of its Jobs' names, where there is room for 13 characters."""
        if self.kind == "bench":
            return f"b{self.index}-{self.step}"
        return f"{self.kind}{self.step}" if self.kind in ("push", "card") else self.kind

    def encode(self) -> str:
        return f"{self.kind}/{self.step}/{self.index}"

    @classmethod
    def decode(cls, text: str) -> Self:
        kind, step, index = text.split("/")
        return cls(cast(Kind, kind), int(step), int(index))

    def benchmark(self, spec: RunSpec) -> BenchmarkBase:
        return spec.benchmarks[self.index]

    def describe(self, spec: RunSpec) -> str:
        if self.kind == "bench":
            return f"{self.benchmark(spec).label} at step {self.step}"
        return {
            "push": f"The upload of step {self.step}",
            "card": f"The model card of step {self.step}",
            "final": "The upload of the final model",
        }.get(self.kind, "Tidying the volume")


def _is_wanted(result: BenchmarkResult | None) -> bool:
    return result is None or bool(result.is_due)


def _result_of(task: Task, status: Status, spec: RunSpec) -> BenchmarkResult | None:
    return status.result(task.step, task.benchmark(spec).label) if task.kind == "bench" else None


def has_ended_before(task: Task, status: Status, spec: RunSpec) -> bool:
    return _result_of(task, status, spec) is not None


def due(status: Status, spec: RunSpec) -> list[Task]:
    """In the order in which each lane takes them."""
    entries = status.checkpoints if status.exported or status.phase != "Failed" else []
    tasks = [Task("push", entry.step) for entry in entries if ledger.needs_upload(entry, status, spec)]
    tasks += [Task("card", entry.step) for entry in entries if ledger.needs_card(entry, spec)]
    tasks += [
        Task("bench", entry.step, index)
        for entry in entries
        for index, benchmark in enumerate(spec.benchmarks)
        if _is_wanted(entry.result(benchmark.label))
    ]
    # Those that have failed before come last, but for step 0, which every gain needs.
    tasks.sort(
        key=lambda task: task.kind == "bench" and task.step > 0 and has_ended_before(task, status, spec)
    )
    if status.training_end_time and not status.is_export_list_final:
        return [*tasks, Task("survey")]
    last = next((entry for entry in reversed(entries) if entry.path), None)
    lacks_release = status.release.is_outdated if status.release else status.phase == "Finishing"
    if lacks_release and spec.hub.repo and last and not tasks and not ledger.has_unlisted_exports(status):
        tasks.append(Task("final", last.step))
    return tasks + [Task("tidy")] * any(entry.path for entry in ledger.spent(status, spec))


def has_its_baseline(task: Task, status: Status, spec: RunSpec) -> bool:
    """A benchmark pairs its results with those of step 0, so it waits for them."""
    if task.kind != "bench" or task.step == 0:
        return True
    return not _is_wanted(status.result(0, task.benchmark(spec).label))


def _is_in(published: str | None, named: str | None) -> bool:
    """The spec may leave the owner to the token."""
    return bool(published and named) and f"/{published}".endswith(f"/{named}")


def publish_order(task: Task, status: Status, spec: RunSpec) -> PublishOrder:
    entry, is_final, best = status.checkpoint(task.step), task.kind == "final", status.best
    assert entry is not None
    repo, revision = (
        spec.hub.repo,
        spec.hub.revision if is_final else step_revision(spec.hub.revision, task.step),
    )
    if task.kind == "card":  # where the weights went, even if the spec has changed since
        repo, revision = entry.repo, entry.revision or revision
    winner = status.checkpoint(best.step) if is_final and best and best.is_proven else None
    return PublishOrder(
        step=task.step,
        repo=repo or "",
        revision=revision,
        scores=entry.benchmarks if spec.benchmarks and ledger.is_benchmarked(entry, spec) else None,
        is_final=is_final,
        best=best if is_final else None,
        best_commit=winner.commit if winner and _is_in(winner.repo, repo) else None,
    )


def tidy_order(status: Status, spec: RunSpec) -> tuple[int, list[int]]:
    """The step through which exports go, and those up to it that stay."""
    spent = [entry.step for entry in ledger.spent(status, spec)]
    through = max(spent, default=0)
    return through, [
        e.step for e in status.checkpoints if e.path and e.step < through and e.step not in spent
    ]


def _with_benchmark(status: Status, step: int, result: BenchmarkResult, spec: RunSpec) -> Status:
    entry, order = status.checkpoint(step), [benchmark.label for benchmark in spec.benchmarks]
    assert entry is not None
    before, others = (
        entry.result(result.name),
        [each for each in entry.benchmarks if each.name != result.name],
    )
    failed = status.failed_benchmarks + bool(result.error) - bool(before and before.error)
    results = sorted([*others, result], key=lambda each: order.index(each.name))
    return ledger.with_entry(changed(status, failed_benchmarks=max(failed, 0)), step, benchmarks=results)


def _shortened(figures: Document) -> Json:
    return {
        name: float(f"{value:.6g}") if isinstance(value, float) else value
        for name, value in figures.model_dump(by_alias=False).items()
    }


def _with_score(status: Status, task: Task, score: Score, spec: RunSpec, now: datetime) -> Status:
    before, label = _result_of(task, status, spec), task.benchmark(spec).label
    if status.checkpoint(task.step) is None or not _is_wanted(before):
        return status
    figures = _shortened(score) | {"baselines": [_shortened(each) for each in score.baselines or ()] or None}
    figures |= {"name": label, "verdict": verdict_of(score.gain_low, score.gain_high)}
    if before:
        # False says that the gain has been asked for, so that it is not asked for again.
        figures |= {
            "failures": before.failures or (1 if before.error else None),
            "is_due": None if before.error else False,
        }
        release = status.release and status.release.model_copy(update={"is_outdated": True})
        status = ledger.with_entry(changed(status, release=release), task.step, card_has_scores=None)
    status = _with_benchmark(status, task.step, BenchmarkResult.model_validate(figures), spec)
    is_new = before is None or before.score is None
    return rescoring.after_score(status, label, now) if is_new else status


def with_result(status: Status, task: Task, result: Result, spec: RunSpec, now: datetime) -> Status | None:
    """Taking one result twice changes nothing. None if it is not the task's kind of result."""
    if task.kind == "bench" and result.score:
        return _with_score(status, task, result.score, spec, now)
    if task.lane == "publish" and (done := result.publication):
        place = done.model_dump(by_alias=False, include={"repo", "revision", "commit"})
        if task.kind == "final":
            return changed(status, release=Release(step=task.step, best_tag=done.best_tag, **place))
        return ledger.with_entry(status, task.step, card_has_scores=done.has_scores, **place)
    if task.lane == "tidy" and (inventory := result.inventory):
        for entry in status.checkpoints:
            if entry.step <= inventory.removed_through and entry.step not in inventory.spared:
                status = ledger.with_entry(status, entry.step, path=None)
        if task.kind == "survey":
            status = changed(status, exported=inventory.exported, is_export_list_final=True)
        return status
    return None


def abandoned(
    status: Status, task: Task, cause: Cause, spec: RunSpec, generation: int, now: datetime
) -> Status | None:
    """The status once a task is given up. None for one that has to be tried again whatever happens."""
    if task.kind == "bench":
        error, before = (
            f"{cause.reason}: {brief(cause.message)}"[:MAX_BRIEF_CHARS],
            _result_of(task, status, spec),
        )
        result = rescoring.failure(task.benchmark(spec).label, error, before, status, generation, now)
        if cause.reason == "ExportNotFound":
            status = ledger.with_entry(status, task.step, path=None)
        return _with_benchmark(status, task.step, result, spec)
    if task.kind == "survey":
        return changed(status, is_export_list_final=True)
    if task.kind == "push" and cause.reason == "ExportNotFound":
        return ledger.with_entry(status, task.step, path=None)
    if task.kind == "card" and cause.reason == "ExportNotFound":  # someone has deleted its branch
        return ledger.with_entry(status, task.step, repo=None, revision=None, commit=None)
    return None


def brief(message: str) -> str:
    """Both ends of a long message: a traceback has its cause last."""
    half = (MAX_BRIEF_CHARS - 70) // 2
    return message if len(message) <= 2 * half else f"{message[:half]} … {message[-half:]}"
