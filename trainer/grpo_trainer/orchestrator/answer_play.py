"""Samples and grades one rank's single answers. Grading starts on each as soon as it ends."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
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
from grpo_trainer.rewards.grader import Grader, Sample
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
        self._early = self.grader.begin()
        self._answered: dict[int, tuple[Rollout, str, Sample]] = {}
        self._failure: BaseException | None = None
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
            self._early.add(at, sample)
            self._answered[at] = rollout, text, sample
        except Exception as error:  # a future would only log it, and the round would never end
            self._failure = error

    def is_sampled(self) -> bool:
        if self._failure:
            raise self._failure
        return len(self._answered) == len(self.assignments)

    def grade(self, played: Sequence[Episode], trainer_state: Any) -> Graded:
        count = len(self.assignments)
        logged: list[tuple[str, float]] = []
        columns: defaultdict[int, dict[str, Any]] = defaultdict(dict)

        def log_extra(name: str, values: Sequence[Any]) -> None:
            for at, value in enumerate(values):
                columns[at][name] = value

        extra = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: logged.append((name, value)),
            "log_extra": log_extra,
        }
        try:
            grades = self.grader.grade([self._answered[at][2] for at in range(count)], extra, self._early)
        except RewardError as error:
            if error.sample is None:
                raise
            raise RewardError(f"{self.questions[error.sample].place}: {error}") from error
        # Some rewards compare a whole group, which can be spread over ranks.
        shares = self.ranks.gather([(grades, logged)])
        scores = self.grader.settle([grade for own, _ in shares for grade in own])
        start = sum(len(own) for own, _ in shares[: self.ranks.rank])
        values = scores.values[start : start + count]
        return Graded(
            episodes=[self._episode(at, own) for at, own in enumerate(values)],
            shown=[self._shown(at, own, columns[at]) for at, own in enumerate(values)],
            counts=scores.counts,
            logged=[pair for _, pairs in shares for pair in pairs],
        )

    def _by_label(self, values: Values) -> dict[str, float | None]:
        return {reward.label: value for reward, value in zip(self.spec.rewards, values, strict=True)}

    def _episode(self, at: int, values: Values) -> Episode:
        (rollout, text, _), question = self._answered[at], self.questions[at]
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
        return Shown(prompt.question, self._answered[at][1], self._by_label(values), prompt.messages, columns)
