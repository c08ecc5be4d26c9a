"""Samples and grades one rank's single answers."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import DEFAULT_ROLE, Episode, Trajectory
from grpo_trainer.core.errors import RewardError
from grpo_trainer.core.group_advantages import Values, total
from grpo_trainer.core.rollout import Request, Rollout, Sampler
from grpo_trainer.data.prompts import Prompt, Prompts
from grpo_trainer.data.template import ReplyStart, Template
from grpo_trainer.episodes.pool import Order
from grpo_trainer.orchestrator.source import Assignment, Graded, Shown
from grpo_trainer.rewards.early import EarlyMarks
from grpo_trainer.rewards.grader import Grade, Grader, Sample, Scores
from grpo_trainer.runtime.ranks import Ranks


@dataclass(frozen=True)
class Question:
    """A row that has been read. It can hold megabytes of tests, so its answers share this one copy."""

    prompt: Prompt
    row: Mapping[str, Any]
    place: str
    ids: Sequence[int]
    reply_start: ReplyStart

    @classmethod
    def read(cls, prompts: Prompts, task: int, template: Template) -> "Question":
        index = prompts.kept[task]
        prompt = prompts.prompt(index)
        ids = template.ids(prompt.messages, prompt.tools)
        return cls(prompt, prompts.rows[index], prompts.rows.place(index), ids, template.reply_start(ids))


@dataclass
class _Logs:
    """What users' rewards log during one call."""

    metrics: list[tuple[str, float]] = field(default_factory=list)
    columns: defaultdict[int, dict[str, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By the position of the sample."""

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, value))

    def log_extra(self, name: str, values: Sequence[Any]) -> None:
        for at, value in enumerate(values):
            self.columns[at][name] = value


def _grades(
    grader: Grader,
    samples: Sequence[Sample],
    trainer_state: Any,
    *,
    early: EarlyMarks | None = None,
    part_of: int | None = None,
) -> tuple[list[Grade], _Logs]:
    logs = _Logs()
    extra = {"trainer_state": trainer_state, "log_metric": logs.log_metric, "log_extra": logs.log_extra}
    try:
        return grader.grade(samples, extra, early, part_of=part_of), logs
    except RewardError as error:
        if error.sample is None:
            raise
        raise RewardError(f"{samples[error.sample].place}: {error}") from error


@dataclass
class AnswerPlay:
    """Making one submits its requests."""

    spec: GRPORunSpec
    assignments: Sequence[Assignment]
    questions: Sequence[Question]
    """For each assignment."""
    sampler: Sampler
    tokenizer: Any
    grader: Grader
    ranks: Ranks
    orders: Sequence[Order] = ()

    def __post_init__(self) -> None:
        # With overlap, all grading is off the learner's path, and needs no head start.
        self._early = None if self.spec.max_staleness else self.grader.begin()
        self._answers: dict[int, tuple[Rollout, str, Sample]] = {}
        self.answered = Future[None]()
        self._note_if_answered()
        limit = self.spec.rollout.max_completion_tokens
        for at, (assignment, question) in enumerate(zip(self.assignments, self.questions, strict=True)):
            future = self.sampler.submit(Request(question.ids, assignment.group, assignment.seed, limit))
            future.add_done_callback(partial(self._take, at))

    def _take(self, at: int, future: Future[Rollout]) -> None:
        if future.cancelled():
            return
        try:
            rollout, question = future.result(), self.questions[at]
            text = self.tokenizer.decode(rollout.completion_ids, skip_special_tokens=True)
            sample = Sample(
                prompt=question.prompt.messages,
                completion=question.reply_start.unclosed + text,
                completion_ids=rollout.completion_ids,
                row=question.row,
                group=rollout.group,
                think_opened=question.reply_start.opens_thinking,
                prompt_text=question.prompt.text,
                place=question.place,
            )
            if self._early:
                self._early.add(at, sample)
            self._answers[at] = rollout, text, sample
        except Exception as error:  # a future would only log it, and the play would never end
            with contextlib.suppress(InvalidStateError):
                self.answered.set_exception(error)
        self._note_if_answered()

    def _note_if_answered(self) -> None:
        if len(self._answers) == len(self.assignments):
            with contextlib.suppress(InvalidStateError):  # the last two have come in different threads
                self.answered.set_result(None)

    @property
    def samples(self) -> list[Sample]:
        return [self._answers[at][2] for at in range(len(self.assignments))]

    def grade(self, played: Sequence[Episode], trainer_state: Any) -> Graded:
        grades, logs = _grades(self.grader, self.samples, trainer_state, early=self._early)
        # Some rewards compare a whole group, which can be spread over ranks.
        shares = self.ranks.gather([(grades, logs.metrics)])
        scores = self.grader.settle([grade for own, _ in shares for grade in own])
        start = sum(len(own) for own, _ in shares[: self.ranks.rank])
        return self.graded(
            replace(scores, values=scores.values[start : start + len(grades)]),
            [logs.columns[at] for at in range(len(grades))],
            [pair for _, pairs in shares for pair in pairs],
        )

    def graded(
        self, scores: Scores, columns: Sequence[Mapping[str, Any]], logged: Sequence[tuple[str, float]]
    ) -> Graded:
        """Takes the values and the logged columns of each of its answers."""
        return Graded(
            episodes=[self._episode(at, own) for at, own in enumerate(scores.values)],
            shown=[self._shown(at, own, columns[at]) for at, own in enumerate(scores.values)],
            counts=scores.counts,
            logged=logged,
        )

    def _by_label(self, values: Values) -> dict[str, float | None]:
        return {reward.label: value for reward, value in zip(self.spec.rewards, values, strict=True)}

    def _episode(self, at: int, values: Values) -> Episode:
        (rollout, text, _), question = self._answers[at], self.questions[at]
        if rollout.is_cut and rollout.completion_ids[-1] == self.tokenizer.pad_token_id:
            rollout = replace(rollout, is_cut=False)  # TRL takes padding for an end
        trajectory = Trajectory(
            DEFAULT_ROLE, reward=total(values, [each.weight for each in self.spec.rewards])
        )
        trajectory.add(question.prompt.messages, rollout, text)
        known = {label: value for label, value in self._by_label(values).items() if value is not None}
        return Episode(
            task=question.place,
            tag="answer",
            group=rollout.group,
            policy_version=rollout.policy_version,
            trajectories=[trajectory],
            ending="Done",
            metrics={f"rewards/{label}": value for label, value in known.items()},
        )

    def _shown(self, at: int, values: Values, columns: Mapping[str, Any]) -> Shown:
        prompt = self.questions[at].prompt
        return Shown(prompt.question, self._answers[at][1], self._by_label(values), prompt.messages, columns)


def grade_together(
    plays: Sequence[AnswerPlay], grader: Grader, trainer_state: Any, share: int
) -> list[Graded]:
    """Grades plays of whole groups in one call. `share` is the number of this rank's answers in a batch.

    Each gets all the metrics that the call has logged, since they may end up in different batches.
    """
    samples = [sample for play in plays for sample in play.samples]
    grades, logs = _grades(grader, samples, trainer_state, part_of=share)
    results, start = [], 0
    for play in plays:
        end = start + len(play.assignments)
        columns = [logs.columns[at] for at in range(start, end)]
        results.append(play.graded(grader.settle(grades[start:end]), columns, logs.metrics))
        start = end
    return results
