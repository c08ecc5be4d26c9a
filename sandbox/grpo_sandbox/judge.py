"""Grades one program: builds it, runs it on each test, and turns each outcome into a verdict."""

import asyncio
import re
from typing import NamedTuple

from grpo_api.grading import Case, CaseResult, Checker, Grade, Manager, Suite, Verdict
from grpo_sandbox import code_tests
from grpo_sandbox.builds import VERDICT_OF_EXCESS, RunJobs, Tools, compile_job, explain
from grpo_sandbox.compare import output_matches, parse_value, value_matches
from grpo_sandbox.jail.job import FIRST_PIPE_FD, MIB, Job, Outcome
from grpo_sandbox.providers import BadSuiteError

_LEAST_OUTPUT_BYTES = 16 * MIB
_TOOL_SECONDS = 20
# Larger outputs are compared in a thread, so that the router goes on answering.
_QUICK_BYTES = 64 << 10

_OUT_OF_MEMORY = re.compile(rb"(MemoryError\b[^\n]*|std::bad_alloc)\s*\Z")
_SKIPPED = CaseResult(verdict=Verdict.SKIPPED)


class _Ruling(NamedTuple):
    verdict: Verdict
    score: float = 0.0
    detail: str = ""


def suite_problem(suite: Suite) -> str | None:
    """What makes the suite unusable for every program, as far as that shows without running anything."""
    for number, case in enumerate(suite.tests if suite.function else (), 1):
        try:
            parse_value(case.output)
            if not isinstance(parse_value(case.input), list):
                return f"the input of test {number} is not a JSON array of arguments"
        except ValueError as error:
            return f"test {number} calls a function, but its input or output is not JSON: {error}"
    return None


def _fault(outcome: Outcome) -> _Ruling | None:
    if outcome.exceeded:
        return _Ruling(VERDICT_OF_EXCESS[outcome.exceeded], detail=explain(outcome))
    if outcome.status == 0:
        return None
    verdict = Verdict.MEMORY_LIMIT if _OUT_OF_MEMORY.search(outcome.stderr) else Verdict.RUNTIME_ERROR
    return _Ruling(verdict, detail=explain(outcome))


def _scored(score: float, detail: str = "") -> _Ruling:
    verdict = Verdict.PASSED if score == 1 else Verdict.PARTIAL if score else Verdict.WRONG_ANSWER
    return _Ruling(verdict, float(score), detail)


def _printed_score(outcome: Outcome, convention: str) -> float | None:
    """None if the checker or manager crashed, or printed no score."""
    try:
        score = float(outcome.stdout.split(None, 1)[0])
    except (IndexError, ValueError):
        return None
    if not outcome.succeeded:
        return None
    if convention == "Codeforces":
        return float(score in (1, 100))
    return score if 0 <= score <= 1 else None


def _not_compiled(suite: Suite, outcome: Outcome) -> Grade:
    return Grade(
        results=[CaseResult(verdict=Verdict.COMPILE_ERROR)] * len(suite.tests), detail=explain(outcome)
    )


class Judge:
    """Raises `JailError` or `BadSuiteError` where the fault is not the program's."""

    def __init__(self, run: RunJobs) -> None:
        self._run = run
        self._tools = Tools(run)

    async def grade(self, suite: Suite, source: bytes) -> Grade:
        if suite.harness:
            return await code_tests.grade(self._run, suite, suite.harness, source)
        tool = await self._tool(suite)
        program = Job(
            "function" if suite.function else "script",
            source,
            function=suite.function or "",
            preamble=suite.preamble,
            seconds=suite.limits.time_seconds,
            memory_bytes=suite.limits.memory_mib * MIB,
        )
        if suite.language == "cpp":
            files = {**suite.files, suite.source_name: source}
            sources = [name for name in files if name.endswith(".cpp") or name == suite.source_name]
            [build] = await self._run([compile_job(files, sources)])
            if not build.succeeded or build.product is None:
                return _not_compiled(suite, build)
            program = program._replace(kind="binary", code=build.product)

        results, detail = [], ""
        for case in suite.tests:
            if suite.manager and tool:
                outcome, ruling = await self._converse(suite.manager, tool, program, case)
            else:
                [outcome] = await self._run([_with_input(program, case, file_io=suite.file_io)])
                if outcome.syntax_error:
                    return _not_compiled(suite, outcome)
                if outcome.bytecode:
                    program = program._replace(bytecode=outcome.bytecode)
                ruling = _fault(outcome) or await self._weigh(suite, tool, case, outcome)
            seconds = round(outcome.cpu_seconds, 3)
            results.append(CaseResult(verdict=ruling.verdict, score=ruling.score, cpu_seconds=seconds))
            detail = detail or (ruling.detail if ruling.score < 1 else "")
            if suite.stop_at_first_failure and not ruling.score:
                break
        return Grade(results=results + [_SKIPPED] * (len(suite.tests) - len(results)), detail=detail)

    async def _tool(self, suite: Suite) -> Job | None:
        """The checker or manager. It is built first, so that a broken one fails all programs alike."""
        if manager := suite.manager:
            binary = await self._tools.build("manager", manager.source, manager.files)
            return Job("binary", binary, seconds=max(_TOOL_SECONDS, suite.limits.time_seconds))
        if (checker := suite.checker) is None:
            return None
        if checker.language == "python":
            return Job("script", checker.source, files=list(checker.files.items()), seconds=_TOOL_SECONDS)
        binary = await self._tools.build("checker", checker.source, checker.files)
        return Job("binary", binary, seconds=_TOOL_SECONDS)

    async def _weigh(self, suite: Suite, tool: Job | None, case: Case, outcome: Outcome) -> _Ruling:
        if suite.function and outcome.product is None:
            return _Ruling(Verdict.RUNTIME_ERROR, detail="exited before the function returned")
        output = outcome.stdout if outcome.product is None else outcome.product
        if suite.checker and tool:
            return await self._check(suite.checker, tool, case, output)
        matches = value_matches if suite.function else output_matches
        if len(output) + len(case.output) < _QUICK_BYTES:
            return _scored(matches(output, case.output, suite.comparison))
        return _scored(await asyncio.to_thread(matches, output, case.output, suite.comparison))

    async def _check(self, checker: Checker, tool: Job, case: Case, output: bytes) -> _Ruling:
        async def consult(answer: bytes) -> Outcome:
            files = {
                "input.txt": case.input,
                "correct_output.txt": case.output,
                "solution_output.txt": answer,
            }
            job = tool._replace(args=list(files), files=[*tool.files, *files.items()])
            return (await self._run([job]))[0]

        outcome = await consult(output)
        if (score := _printed_score(outcome, checker.convention)) is not None:
            return _scored(score, outcome.stderr[-1000:].decode(errors="replace").strip())
        # Malformed output crashes many checkers. That must score 0, or it would be a way out of a bad reward.
        control = await consult(case.output)
        if _printed_score(control, checker.convention) is None:
            raise BadSuiteError(f"the checker gives no score even to the expected output: {explain(control)}")
        return _scored(0, f"the checker could not read the output: {explain(outcome)}")

    async def _converse(
        self, manager: Manager, tool: Job, program: Job, case: Case
    ) -> tuple[Outcome, _Ruling]:
        """Pipe 2n runs from copy n to the manager, and pipe 2n + 1 back."""
        ends = [(pipe, pipe % 2 == 1) for pipe in range(2 * manager.processes)]
        paths = [f"/dev/fd/{FIRST_PIPE_FD + pipe}" for pipe, _ in ends]
        piped = manager.io == "Stdio"
        copies = [
            program._replace(
                pipes=[(2 * index + 1, False), (2 * index, True)],
                piped_stdio=piped,
                args=([] if piped else paths[:2]) + ([str(index)] if manager.processes > 1 else []),
            )
            for index in range(manager.processes)
        ]
        ruled, *outcomes = await self._run([tool._replace(stdin=case.input, pipes=ends, args=paths), *copies])
        score = _printed_score(ruled, "CMS")
        for outcome in outcomes:
            # A manager that hangs up on a wrong answer makes the program crash; the answer is the cause.
            if (fault := _fault(outcome)) and (outcome.exceeded or score != 0):
                return outcome, fault
        return outcomes[0], _scored(score or 0, explain(ruled))


def _with_input(program: Job, case: Case, *, file_io: bool) -> Job:
    job = program._replace(stdin=case.input, file_bytes=max(_LEAST_OUTPUT_BYTES, 2 * len(case.output)))
    return job._replace(files=[("input.txt", case.input)], collect="output.txt") if file_io else job
