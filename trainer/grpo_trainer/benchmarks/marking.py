"""Gives each completion its value, with the graders of training. An outage gives no value at all."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from grpo_api.benchmarks import Benchmark
from grpo_api.errors import Outage
from grpo_api.service_keys import Keys
from grpo_trainer.benchmarks import gpqa
from grpo_trainer.benchmarks.completions import Completion
from grpo_trainer.benchmarks.folder import ProblemResult
from grpo_trainer.benchmarks.problems import Problem, ProblemSet
from grpo_trainer.benchmarks.protocols import reward_of
from grpo_trainer.benchmarks.questions import question_key, row_text
from grpo_trainer.benchmarks.scoring import NO_VALUE, UNREADABLE, result_of
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.grader import NO_TRAINER, Grade, Grader, GradingContext, Sample
from grpo_trainer.rewards.mishaps import require_a_success
from grpo_trainer.rewards.thinking import reply

_SAMPLES_AT_ONCE = 256
# One problem's tests can take a hundred megabytes.
_CODE_PROBLEMS_AT_ONCE = 8
_TRIES = 3

_Batch = list[tuple[Problem, list[Sample]]]
_Marks = list[tuple[float | None, str | None]]


@dataclass(frozen=True)
class Graders:
    """Says where grading happens, and how long it waits for a sandbox or a judge that is down."""

    sandbox_url: str | None = None
    sandbox_token: str | None = field(default=None, repr=False)
    maths_workers: int = 1
    max_wait_seconds: float = 0
    retry_seconds: float = 0.1
    service_keys: Keys = field(default_factory=dict, repr=False)

    def context(self, benchmark: Benchmark, patience: "Patience") -> GradingContext:
        return GradingContext(
            max_completion_tokens=benchmark.max_completion_tokens or 0,
            sandbox_url=self.sandbox_url,
            sandbox_token=self.sandbox_token,
            workers=self.maths_workers,
            on_wait=patience.on_wait,
            retry_seconds=self.retry_seconds,
            service_keys=self.service_keys,
        )


class Patience:
    """Ends a wait for the sandbox or a judge that has lasted too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._waiting_since: float | None = None
        self._outage: Outage | None = None

    def on_wait(self, reason: str | None) -> None:
        if reason is None:
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        if time.monotonic() - self._waiting_since >= self._seconds:
            self._outage = Outage(f"No score, as {reason}. Check it and its log, then try again.")
            raise self._outage

    def check(self) -> None:
        """Raises the Outage again, for a thread other than the one that met it."""
        if self._outage:
            raise Outage(*self._outage.args)


def _grades(grader: Grader, samples: Sequence[Sample]) -> list[Grade]:
    """Grades the samples, and then alone each that a broken call took along. Training gives that up soon."""
    return [
        grader.grade([sample], NO_TRAINER)[0]
        if grade.leaves_group and grade.marks[0].event in UNREADABLE
        else grade
        for sample, grade in zip(samples, grader.grade(samples, NO_TRAINER), strict=True)
    ]


def _mark(value: float | None, grade: Grade) -> tuple[float | None, str | None]:
    """Gives a completion's value and event. A bare None is a user's, and may be the answer's fault."""
    (mark,) = grade.marks
    event = mark.event or (NO_VALUE if mark.value is None else None)
    return None if event in UNREADABLE else value, event


class Marker:
    """Grades completions. Make it before generating, so that a reward that cannot load costs no GPU time."""

    def __init__(self, benchmark: Benchmark, graders: Graders) -> None:
        self._benchmark = benchmark
        reward = reward_of(benchmark)
        self._weight = reward.weight if reward else 1.0
        context = replace(graders.context(benchmark, Patience(graders.max_wait_seconds)), max_outage_share=0)
        self._grader = Grader([reward], context) if reward else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._grader:
            self._grader.close()

    def mark(self, problems: ProblemSet, completions: Sequence[Completion]) -> Iterator[ProblemResult]:
        """Yields each problem's result, in order. Raises Outage rather than leave a completion unjudged.

        Unreadable completions get their values from `with_worst_values`, once all others have theirs.
        """
        keys = {problem.id: question_key(problem.prompt.messages) for problem in problems.problems}
        has_one_prompt = len(set(keys.values())) == 1  # then only the other columns tell rows apart
        for batch in self._batches(problems, completions):
            marks = iter(self._marks(batch))
            for problem, samples in batch:
                own = [next(marks) for _ in samples]
                values = [None if value is None else value * self._weight for value, _ in own]
                key = digest(row_text(samples[0].row)) if has_one_prompt else keys[problem.id]
                yield result_of(problem.id, problem.digest, values, [event for _, event in own], key)
        if self._grader:
            require_a_success(self._grader.take_tallies())

    def _batches(self, problems: ProblemSet, completions: Sequence[Completion]) -> Iterator[_Batch]:
        by_problem = defaultdict(list)
        for completion in sorted(completions, key=lambda completion: completion.sample):
            by_problem[completion.id].append(completion)
        most = _CODE_PROBLEMS_AT_ONCE if self._benchmark.runs_code else _SAMPLES_AT_ONCE
        batch: _Batch = []
        for group, (problem, row) in enumerate(problems.with_columns()):
            samples = [
                Sample(
                    problem.prompt.messages,
                    each.completion,
                    each.completion_ids,
                    row,
                    group,
                    each.think_opened,
                    problem.prompt.text,
                    problem.place,
                )
                for each in by_problem[problem.id]
            ]
            batch.append((problem, samples))
            if len(batch) == most or sum(len(each) for _, each in batch) >= _SAMPLES_AT_ONCE:
                yield batch
                batch = []
        if batch:
            yield batch

    def _marks(self, batch: _Batch) -> _Marks:
        samples = [sample for _, own in batch for sample in own]
        if self._grader is None:
            letters = [(gpqa.chosen_letter(reply(sample)), sample.row["answer"]) for sample in samples]
            return [(float(chosen == right), None if chosen else "no_answer") for chosen, right in letters]
        for _ in range(_TRIES):
            try:
                grades = _grades(self._grader, samples)
            except RewardError as error:
                if error.sample is None:
                    raise
                place = [problem.place for problem, own in batch for _ in own][error.sample]
                raise RewardError(f"{place}: {error}") from error
            scores = self._grader.settle(grades)
            if not scores.counts["outages"]:
                return [_mark(row[0], grade) for row, grade in zip(scores.values, grades, strict=True)]
        raise Outage(
            f"The grader failed {_TRIES} times on {scores.counts['outages']} completions, through no fault "
            "of theirs. Check this log, the sandbox's or judge's, and this process's memory, then try again."
        )
