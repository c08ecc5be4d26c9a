"""The rewards for a program: whether it is laid out well, and which tests it passes."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from grpo_api.grading import MAX_SOURCE_BYTES, CaseResult, Grade, Verdict
from grpo_api.rewards import CONTEST_REWARDS, Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.code import contests
from grpo_trainer.rewards.code.client import Batch
from grpo_trainer.rewards.code.fences import blocks, find_last_block, find_program
from grpo_trainer.rewards.code.problems import BadRowError, Problem, row_language, structured
from grpo_trainer.rewards.code.reading import read_problem
from grpo_trainer.rewards.code.router import Job, Router
from grpo_trainer.rewards.layout import answer_section
from grpo_trainer.rewards.samples import OUTAGE, GradingContext, Mark, Sample, bad_row
from grpo_trainer.rewards.thinking import reply, with_opening_tag

CF_NO_CODE = -1.0
CF_NO_COMPILE = -0.1
PASS_RATE_WEIGHT = 0.1

# Only programs that get as far as a broken checker meet it, so it would favour some of a group.
_BROKEN_TESTS = Mark(None, "broken_tests", leaves_group=True)


@dataclass
class _Run:
    """One program on its way through the parts of one problem."""

    problem: Problem
    source: bytes | None
    results: list[CaseResult] = field(default_factory=list)
    mishap: Mark | None = None

    def needs(self, part: int) -> bool:
        if self.source is None or self.mishap or part >= len(self.problem.parts):
            return False
        stops_early = self.problem.parts[part].stop_at_first_failure
        return not any(
            result.verdict is Verdict.COMPILE_ERROR or (stops_early and result.score == 0)
            for result in self.results
        )

    def record(self, grade: Grade | None) -> None:
        if grade is None:
            self.mishap = OUTAGE
        elif grade.failure:
            cause = f"the sandbox cannot run this row's tests: {grade.failure.message}"
            self.mishap = replace(_BROKEN_TESTS, detail=cause)
        else:
            self.results += grade.results


def code_format(reward: Reward, sample: Sample) -> float:
    """1 if the tags are as `format` wants them and the answer holds a closed block in the right language."""
    try:
        info = structured(sample.row.get("verification_info"), "verification_info")
    except BadRowError:
        info = None  # The rewards that run the tests say what is wrong with them.
    language = row_language(reward, sample.row, info)
    answer = answer_section(with_opening_tag(sample)) or ""
    return float(any(block.closed and block.language == language for block in blocks(answer)))


async def mark_code(
    rewards: Sequence[Reward], samples: Sequence[Sample], context: GradingContext
) -> dict[str, list[Mark]]:
    """Runs the samples' programs, and returns their marks by the reward's label.

    Rewards that differ only in how they score the same tests share one run.
    """
    sharing = defaultdict(list)
    for reward in rewards:
        kind = reward.name if reward.name in CONTEST_REWARDS else reward.data_column
        settings = reward.model_dump_json(exclude={"name", "weight", "alias", "column", "scoring_mode"})
        sharing[kind, settings].append(reward)
    marks: dict[str, list[Mark]] = {}
    for alike in sharing.values():
        runs = await asyncio.to_thread(_plan, alike[0], samples, all(map(_is_all_or_nothing, alike)))
        await _execute(list({id(run): run for run in runs}.values()), context)
        marks |= {reward.label: [_mark(reward, run) for run in runs] for reward in alike}
    return marks


def _is_all_or_nothing(reward: Reward) -> bool:
    return reward.name in ("binary_code", "ioi_code") or reward.scoring_mode == "pass_fail"


def _plan(reward: Reward, samples: Sequence[Sample], stop_early: bool) -> list[_Run]:
    """A run for each sample. A group's tests are read once, and its equal programs share a run."""
    known: dict[int, tuple[Mapping[str, Any], Problem | Mark]] = {}
    distinct: dict[tuple[int, bytes | None], _Run] = {}
    runs = []
    for sample in samples:
        if sample.group not in known or known[sample.group][0] != sample.row:
            try:
                known[sample.group] = sample.row, read_problem(reward, sample.row, stop_early=stop_early)
            except BadRowError as error:
                known[sample.group] = sample.row, bad_row(f"reward {reward.label}: {error}.")
        problem = known[sample.group][1]
        if isinstance(problem, Mark):
            runs.append(_Run(Problem(()), None, mishap=problem))
            continue
        source = _source(reward, problem, sample)
        runs.append(distinct.setdefault((id(problem), source), _Run(problem, source)))
    return runs


def problem_of(reward: Reward, row: Mapping[str, Any]) -> Problem:
    """The row's tests, read without a sandbox. For a bad row it raises a RewardError."""
    try:
        return read_problem(reward, row, stop_early=False)
    except BadRowError as error:
        raise RewardError(f"reward {reward.label}: {error}.", 0) from error


def _source(reward: Reward, problem: Problem, sample: Sample) -> bytes | None:
    if not problem.parts:
        return None
    suite = problem.parts[0]
    language = suite.language
    if reward.comparison == "LiveCodeBench":
        program = find_last_block(reply(sample), language)
    else:
        has_input = not (suite.function or suite.harness) and any(case.input.strip() for case in suite.tests)
        program = find_program(reply(sample), language, names=problem.names, has_input=has_input)
    if program is None:
        return None
    if reward.name in CONTEST_REWARDS and language == "cpp":
        program = contests.with_includes(problem, program)
    source = program.encode(errors="surrogatepass")
    return source if len(source) <= MAX_SOURCE_BYTES else None


async def _execute(runs: Sequence[_Run], context: GradingContext) -> None:
    router = Router(context.sandbox_url or "", context.sandbox_token)
    tolerated = context.max_outage_share * sum(run.needs(0) for run in runs)
    part = 0
    while due := [run for run in runs if run.needs(part)]:
        jobs = [Job(run.problem.parts[part], run.source or b"") for run in due]
        grades = await Batch(router, jobs, context).grade(tolerated)
        for run, grade in zip(due, grades, strict=True):
            run.record(grade)
        tolerated -= sum(grade is None for grade in grades)
        part += 1


def _mark(reward: Reward, run: _Run) -> Mark:
    if run.mishap:
        return run.mishap
    if not run.problem.parts:
        return Mark(None, "no_tests")
    if run.source is None:
        return Mark(CF_NO_CODE if reward.name == "cf_code" else 0.0, "no_code")
    verdicts = [result.verdict for result in run.results]
    if Verdict.COMPILE_ERROR in verdicts:
        return Mark(CF_NO_COMPILE if reward.name == "cf_code" else 0.0, "compile_errors")
    event = "code_timeouts" if Verdict.TIME_LIMIT in verdicts else None
    if reward.name == "ioi_code":
        return Mark(round(min(result.score for result in run.results), run.problem.score_places), event)
    tests = sum(len(part.tests) for part in run.problem.parts) - verdicts.count(Verdict.EXCLUDED)
    passed = verdicts.count(Verdict.PASSED)
    if _is_all_or_nothing(reward):
        return Mark(float(passed == tests), event)
    if reward.name == "code" or reward.scoring_mode == "partial":
        return Mark(passed / tests, event)
    all_passed = 1.0 if passed == tests else 0.0
    return Mark(all_passed + PASS_RATE_WEIGHT * (passed / tests), event)
