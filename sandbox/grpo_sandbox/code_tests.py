"""Grades a program on tests that are Python code, with the two processes of `grpo_sandbox.jail.harness`."""

import json
import marshal
from collections.abc import Sequence
from typing import NamedTuple

from grpo_api.grading import Case, CaseResult, Grade, Harness, Suite, Verdict
from grpo_sandbox.builds import VERDICT_OF_EXCESS, RunJobs, explain
from grpo_sandbox.jail.job import MIB, Job, Outcome
from grpo_sandbox.providers import BadSuiteError

# What the tester gets beyond the test's limit, to load the tests and what they import.
_TESTER_SECONDS = 5
# The tester holds copies of the arguments and results, so its memory follows the program's limit.
_LEAST_TESTER_BYTES = 256 * MIB
# Compiling long lists of literals takes this much memory for each byte of source.
_BYTES_PER_SOURCE_BYTE = 300


class _Ruling(NamedTuple):
    verdict: Verdict
    detail: str = ""


def _jobs(suite: Suite, setting: Harness, tests: Sequence[Case], source: bytes) -> list[Job]:
    plan = setting.model_dump(exclude={"together"}, by_alias=False) | {
        "stop_at_first_failure": suite.stop_at_first_failure,
        "tests": [test.input for test in tests],
    }
    size = len(setting.given) + len(setting.prelude) + len(setting.setup) + max(len(t.input) for t in tests)
    program_bytes = suite.limits.memory_mib * MIB
    tester = Job(
        "tester",
        marshal.dumps(plan),
        args=["pytest"] if setting.runner == "Pytest" else [],
        pipes=[(0, False), (1, True)],
        seconds=suite.limits.time_seconds + _TESTER_SECONDS,
        memory_bytes=max(_LEAST_TESTER_BYTES, program_bytes // 2) + _BYTES_PER_SOURCE_BYTE * size,
    )
    program = Job(
        "tested",
        source,
        preamble=True,
        pipes=[(1, False), (0, True)],
        seconds=suite.limits.time_seconds,
        memory_bytes=program_bytes,
    )
    return [tester, program]


async def grade(run: RunJobs, suite: Suite, setting: Harness, source: bytes) -> Grade:
    """Tests that belong together share a pair of processes, until one of them ends those.

    The limits are for each test, so a test that meets one after others have run starts again in a new pair.
    """
    rulings: list[_Ruling] = []
    seconds: list[float] = []
    at_once = len(suite.tests) if setting.together else 1
    while len(rulings) < len(suite.tests):
        tests = suite.tests[len(rulings) :][:at_once]
        tester, program = await run(_jobs(suite, setting, tests, source))
        ruled = _read_report(suite, tester, program, len(tests), len(suite.tests) - len(rulings))
        if not ruled:
            at_once = 1
        rulings += ruled
        seconds += [round(program.cpu_seconds / len(ruled), 3) for _ in ruled]
        if suite.stop_at_first_failure and any(map(_is_failure, ruled)):
            break
    results = [
        CaseResult(verdict=ruling.verdict, score=float(ruling.verdict is Verdict.PASSED), cpu_seconds=used)
        for ruling, used in zip(rulings, seconds, strict=True)
    ]
    if all(ruling.verdict is Verdict.EXCLUDED for ruling in rulings):
        raise BadSuiteError("the file skips every one of its tests")
    return Grade(
        results=results + [CaseResult(verdict=Verdict.SKIPPED)] * (len(suite.tests) - len(results)),
        detail=next((ruling.detail for ruling in rulings if _is_failure(ruling)), ""),
    )


def _is_failure(ruling: _Ruling) -> bool:
    return ruling.verdict not in (Verdict.PASSED, Verdict.EXCLUDED)


def _read_report(suite: Suite, tester: Outcome, program: Outcome, asked: int, left: int) -> list[_Ruling]:
    """Rulings on the first of the `asked` tests, or on all that are `left` if the program does not load.

    There are none if the program went past a limit and it is not known in which test.
    """
    if tester.exceeded == "output":
        # The report is lost with the rest. The program can cause this, so it must not be the tests' fault.
        return [_Ruling(Verdict.OUTPUT_LIMIT, explain(tester))] * left
    events = [json.loads(line) for line in tester.stdout.split(b"\n")[:-1]]
    if not events or events[0][0] != "Ready":
        raise BadSuiteError(f"the tests cannot be run: {events[0][1] if events else explain(tester)}")
    last, detail = events[-1]
    excess = next((outcome for outcome in (program, tester) if outcome.exceeded), None)
    if excess and excess.exceeded:
        ending = _Ruling(VERDICT_OF_EXCESS[excess.exceeded], explain(excess))
    elif program.syntax_error:
        ending = _Ruling(Verdict.COMPILE_ERROR, explain(program))
    elif last == Verdict.MEMORY_LIMIT:
        ending = _Ruling(Verdict.MEMORY_LIMIT, detail)
    else:
        ending = _Ruling(Verdict.RUNTIME_ERROR, detail or explain(tester))
    if ["Loaded", ""] not in events:
        return [ending] * left
    finished = events[2:-1] if last in ("Ended", "OutOfFiles", Verdict.MEMORY_LIMIT) else events[2:]
    rulings = [_Ruling(Verdict(verdict), detail) for verdict, detail in finished]
    if len(rulings) == asked or (suite.stop_at_first_failure and any(map(_is_failure, rulings))):
        # The jail may notice only at the end that there was too much memory or output.
        if excess:
            return [ending] if asked == 1 else []
        return rulings
    if rulings and (ending.verdict in VERDICT_OF_EXCESS.values() or last == "OutOfFiles"):
        return rulings
    return [*rulings, ending]
