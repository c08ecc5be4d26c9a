"""Grades completions with a run's rewards. This is the package's interface."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, Self

from grpo_api.rewards import MATHS_REWARDS, Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.reward_columns import columns_of
from grpo_trainer.rewards import countdown, layout, shaping
from grpo_trainer.rewards.code.rewards import code_format, mark_code
from grpo_trainer.rewards.custom import reward as custom
from grpo_trainer.rewards.custom.process import FunctionProcess
from grpo_trainer.rewards.early import EarlyMarks, Marks
from grpo_trainer.rewards.judge import reward as judge
from grpo_trainer.rewards.judge.client import COSTS
from grpo_trainer.rewards.maths.pool import MathsPool
from grpo_trainer.rewards.maths.rewards import mark_maths
from grpo_trainer.rewards.mishaps import Mishaps, Tally, is_function_failure
from grpo_trainer.rewards.samples import OUTAGE, Grade, GradingContext, Mark, Sample, Scores, bad_row
from grpo_trainer.rewards.thinking import reply, with_opening_tag
from grpo_trainer.runtime.event_loop import BackgroundLoop

__all__ = [
    "NO_TRAINER",
    "Grade",
    "Grader",
    "GradingContext",
    "Sample",
    "Scores",
]


# Functions written for TRL may call these where there is no trainer to log to.
NO_TRAINER = {"trainer_state": None, "log_metric": lambda *_, **__: None, "log_extra": lambda *_, **__: None}

_MATHS_EVENTS = ("unreadable_gold", "no_answer", "math_timeouts", "math_undecided", "bad_rows")
_CODE_EVENTS = ("no_tests", "broken_tests", "no_code", "compile_errors", "code_timeouts", "bad_rows")


def _events(reward: Reward) -> tuple[str, ...]:
    """What the reward may count. All are reported for every batch, so that no metric has gaps."""
    if reward.name in MATHS_REWARDS:
        return _MATHS_EVENTS
    if reward.runs_code:
        return _CODE_EVENTS
    if reward.name == "custom":
        return custom.EVENTS
    if reward.name == "judge":
        return (*judge.EVENTS, *COSTS)
    if reward.name == "countdown":
        return ("bad_rows",)
    return ("pattern_timeouts",) if reward.pattern else ()


def _value(reward: Reward, index: int, grade: Grade, group: Sequence[Grade]) -> float | None:
    """The final value of the reward at `index`, for one grade of `group`."""
    mark = grade.marks[index]
    if grade.leaves_group:
        return None
    if reward.name == "length" and mark.value is not None:
        lengths = [each.characters for each in group]
        return shaping.length(grade.characters, min(lengths), max(lengths), correct=bool(mark.value))
    # As in TRL, None for a whole group means that the reward does not apply to its row.
    is_passed_over = (
        reward.name == "custom"
        and mark.value is None
        and any(each.marks[index].value is not None for each in group)
    )
    if is_function_failure(mark) or is_passed_over:
        # The worst of its group, or a model would learn to break a function that would have punished it.
        worst = max if reward.weight < 0 else min
        return worst([0.0, *(each.marks[index].value or 0.0 for each in group)])
    return mark.value


class Grader:
    """Grades in two phases: each rank grades its share, then anyone settles the grades of all ranks."""

    def __init__(self, rewards: Sequence[Reward], context: GradingContext) -> None:
        for label, uses in Counter(reward.label for reward in rewards).items():
            if uses > 1:
                raise RewardError(f"{uses} rewards are called {label}. Tell them apart with `alias`.")
        for reward in rewards:
            if reward.name == "end_state":
                raise RewardError(
                    "end_state grades the files that an episode leaves, and no text. Use it in a run with "
                    "tools, and try its tasks with `grpo preflight`."
                )
            if reward.runs_code and not context.sandbox_url:
                raise RewardError(f"reward {reward.label} runs code, but no sandbox router was given.")
        self._rewards = tuple(rewards)
        self._context = context
        self._pool = MathsPool(context.workers, context.on_progress)
        self._loop = BackgroundLoop()
        self._closed = False
        self._met_outage: list[bool] = []
        """For the latest samples that were graded as part of a batch."""
        self._mishaps = Mishaps([reward.label for reward in rewards])
        own = [reward for reward in rewards if reward.name == "custom"]
        self._process = FunctionProcess([reward.function or "" for reward in own], context.import_seconds)
        self._judges: dict[str, judge.Judge] = {}
        try:
            self._loop.wait(self._open_judges())
            loaded = self._loop.wait(self._process.load()) if own else {}
            self._custom = {
                reward.label: custom.CustomReward(
                    reward, loaded[reward.function or ""], self._process, context.on_progress
                )
                for reward in own
            }
        except BaseException:
            self.close()
            raise

    async def _open_judges(self) -> None:
        for reward in self._rewards:
            if reward.name == "judge":
                self._judges[reward.label] = judge.Judge(reward, self._context)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._loop.wait(self._pool.close())
            self._loop.wait(self._process.close())
            for each in self._judges.values():
                self._loop.wait(each.close())
            self._loop.close()

    def begin(self) -> EarlyMarks:
        """Starts the grading of a batch whose samples come one by one. Pass the result to `grade`."""
        impatient = replace(self._context, max_outage_share=1, max_wait_seconds=0, retry_seconds=0)
        return EarlyMarks(self._loop, lambda samples: self._mark_elsewhere(samples, impatient))

    def grade(
        self,
        samples: Sequence[Sample],
        extra: Mapping[str, Any] = MappingProxyType({}),
        early: EarlyMarks | None = None,
        *,
        part_of: int | None = None,
    ) -> list[Grade]:
        """Grades this rank's share. `extra` goes to users' functions as keywords.

        Where a share of `part_of` samples comes in several calls, one at a time, they bear as many outages
        between them as one call would.
        """
        if not samples:
            return []
        self._check_columns(samples)
        size = max(part_of or 0, len(samples))
        earlier = self._met_outage[len(samples) - size :] if size > len(samples) else []
        bearable = max(self._context.max_outage_share * size - sum(earlier), 0)
        marks = self._marks(samples, extra, early, bearable)
        grades = [
            Grade(
                tuple(marks[reward.label][index] for reward in self._rewards),
                sample.group,
                len(sample.completion),
            )
            for index, sample in enumerate(samples)
        ]
        self._mishaps.note(samples, grades)
        if part_of:
            self._met_outage = [*earlier, *(OUTAGE in grade.marks for grade in grades)]
        return grades

    def settle(self, grades: Sequence[Grade]) -> Scores:
        """Final values from the grades of all ranks. A completion that met an outage gets only None."""
        groups = defaultdict(list)
        for grade in grades:
            if not grade.leaves_group:
                groups[grade.group].append(grade)
        counts = {"outages": 0} | {event: 0 for reward in self._rewards for event in _events(reward)}
        for grade in grades:
            for event in {mark.event for mark in grade.marks if mark.event}:
                counts[event] += 1
            for name, amount in (cost for mark in grade.marks for cost in mark.costs.items()):
                counts[name] += amount
        values = [
            [_value(reward, index, grade, groups[grade.group]) for index, reward in enumerate(self._rewards)]
            for grade in grades
        ]
        return Scores(values, counts)

    def check(self) -> None:
        """Raises the RewardError of a judge that was refused, which a workflow may have caught."""
        for each in self._judges.values():
            each.check()

    def take_tallies(self) -> list[Tally]:
        """How each reward has fared on this rank since the last call. It raises what `check` does."""
        self.check()
        return self._mishaps.take_tallies()

    def _check_columns(self, samples: Sequence[Sample]) -> None:
        for reward in self._rewards:
            fix = "Add it, or name another with the parameter `column`." if reward.data_column else "Add it."
            for column in columns_of(reward):
                for index, sample in enumerate(samples):
                    if column not in sample.row:
                        raise RewardError(
                            f"reward {reward.label} needs the column {column!r}, but the row has "
                            f"{', '.join(map(repr, sample.row)) or 'no columns'}. {fix}",
                            index,
                        )

    async def _mark_elsewhere(self, samples: Sequence[Sample], context: GradingContext) -> Marks:
        """The rewards that the maths workers, the sandbox and judges work out."""
        maths = [reward for reward in self._rewards if reward.name in MATHS_REWARDS]
        code = [reward for reward in self._rewards if reward.runs_code]
        work = [
            asyncio.create_task(mark_maths(maths, samples, self._pool)),
            asyncio.create_task(mark_code(code, samples, context)),
            *(asyncio.create_task(self._mark_by_judge(label, samples)) for label in self._judges),
        ]
        try:
            parts = await asyncio.gather(*work)
        finally:
            for each in work:
                each.cancel()
        return {label: marks for part in parts for label, marks in part.items()}

    async def _mark_by_judge(self, label: str, samples: Sequence[Sample]) -> Marks:
        """Even early marks wait for a judge, since asking it once more with the batch would cost money."""
        return {label: await self._judges[label].mark(samples)}

    def _marks(
        self, samples: Sequence[Sample], extra: Mapping[str, Any], early: EarlyMarks | None, bearable: float
    ) -> Marks:
        """The sandbox and the maths workers are busy while this thread does the rest.

        With more than `bearable` samples that the sandbox has not graded, it waits.
        """
        known = early.result() if early else {}
        left = [sample for at, sample in enumerate(samples) if at not in known]
        context = replace(self._context, max_outage_share=bearable / max(len(left), 1))
        elsewhere = self._loop.start(self._mark_elsewhere(left, context))
        marks = {}
        try:
            for reward in self._rewards:
                if reward.name == "custom":
                    marks[reward.label] = self._loop.wait(self._custom[reward.label].mark(samples, extra))
                elif reward.name not in MATHS_REWARDS and not reward.needs_service:
                    marks[reward.label] = [self._mark_text(reward, sample) for sample in samples]
            late = elsewhere.result()
        finally:
            elsewhere.cancel()
        for label, values in late.items():
            rest = iter(values)
            marks[label] = [known[at][label] if at in known else next(rest) for at in range(len(samples))]
        return marks

    def _mark_text(self, reward: Reward, sample: Sample) -> Mark:
        match reward.name:
            case "format" if reward.pattern:
                return layout.matches(reward.pattern, with_opening_tag(sample))
            case "format":
                return Mark(float(layout.answer_section(with_opening_tag(sample)) is not None))
            case "code_format":
                return Mark(code_format(reward, sample))
            case "countdown":
                try:
                    problem = countdown.problem_of(sample.row)
                except RewardError as error:
                    return bad_row(str(error))
                return Mark(float(countdown.is_solution(countdown.answer_in(reply(sample)), *problem)))
            case "tag_count":
                return Mark(layout.tag_count(with_opening_tag(sample)))
            case "reasoning_steps":
                return Mark(layout.reasoning_steps(sample.completion))
            case "repetition_penalty":
                return Mark(shaping.repetition_penalty(reward, sample.completion))
            case "soft_overlong_punishment":
                tokens, limit = len(sample.completion_ids), self._context.max_completion_tokens
                return Mark(shaping.soft_overlong_punishment(reward, tokens, limit))
        raise AssertionError(f"{reward.name} is not a reward for text")
