"""Reads the rows of open-r1/codeforces and open-r1/ioi."""

import math
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from grpo_api.grading import MAX_MEMORY_MIB, MAX_TIME_SECONDS, MIB, Checker, Comparison, Limits, Manager
from grpo_api.rewards import DEFAULT_TEST_SECONDS, Reward
from grpo_trainer.rewards.code import stored_tests
from grpo_trainer.rewards.code.problems import (
    DEFAULT_MEMORY_MIB,
    BadRowError,
    Problem,
    make_suites,
    row_language,
    runnable,
    structured,
)

_STANDARD_HEADER = "#include <bits/stdc++.h>\n"
_COMMUNICATION = "task_type_parameters_Communication_"


def read_codeforces(reward: Reward, row: Mapping[str, Any], *, stop_early: bool, fetches: bool) -> Problem:
    if row.get("interaction_format"):
        # The data has no interactor to talk to.
        return Problem(())
    tests = [_pair(test) for test in structured(row["official_tests"], "official_tests") or ()]
    if reward.tests_path:
        problem = str(row.get("id"))
        contest = problem.partition("/")[0]
        if not contest.isdecimal():
            raise BadRowError(f"column 'id' holds {problem!r}. With testsPath it must be like 1873/A")
        tests += stored_tests.codeforces(reward.tests_path, int(contest), problem) if fetches else [("", "")]
    language = runnable(row_language(reward, row))
    checker = row.get("generated_checker")
    parts = make_suites(
        tests,
        language=language,
        limits=_limits(reward, row, mib_per_unit=1),
        comparison=Comparison(mode="Tokens"),
        checker=Checker(language="python", convention="Codeforces", source=checker) if checker else None,
        file_io=row.get("input_mode") == "file",
        stop_at_first_failure=stop_early,
    )
    return Problem(parts)


def read_ioi(reward: Reward, row: Mapping[str, Any], *, stop_early: bool, fetches: bool) -> Problem:
    if row.get("task_type") not in (None, "", "Batch", "Communication"):
        return Problem(())
    name = str(row["id"])
    files = _grader_files(row)
    headers = {path.name: text for path, text in files.items() if path.suffix in (".h", ".hpp")}
    sources = {path.name: text for path, text in files.items() if path.suffix == ".cpp"}
    checker, manager = sources.pop("checker.cpp", None), sources.pop("manager.cpp", None)
    if "grader.cpp" in sources and "stub.cpp" in sources:
        # Each has a main function.
        del sources["grader.cpp" if manager else "stub.cpp"]
    judge: dict[str, Any] = {}
    if manager:
        judge["manager"] = Manager(source=manager, files=headers, **_communication(files))
    elif checker:
        judge["checker"] = Checker(language="cpp", convention="CMS", source=checker, files=headers)
    parts = make_suites(
        _ioi_tests(reward, row, fetches=fetches),
        language="cpp",
        limits=_limits(reward, row, mib_per_unit=1 / MIB),
        comparison=Comparison(mode="Tokens"),
        files=headers | sources,
        source_name=f"{name.lower()}.cpp",
        stop_at_first_failure=stop_early,
        **judge,
    )
    own_header = next((header for header in headers if header.lower() == f"{name.lower()}.h"), None)
    places = _number(row, "score_precision")
    return Problem(parts, own_header, 2 if places is None else int(places))


def with_includes(problem: Problem, source: str) -> str:
    """A contest's C++ program with the lines that models often leave out."""
    # Some problems' headers have no include guard.
    own_header = f'#include "{problem.header}"\n' if problem.header and problem.header not in source else ""
    namespace = "" if "std::" in source else "using namespace std;\n"
    return _STANDARD_HEADER + own_header + namespace + source


def _pair(test: Any) -> tuple[str, str]:
    pair = (test.get("input"), test.get("output")) if isinstance(test, Mapping) else test
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str)):
        raise BadRowError(f'a test is {test!r:.60}. Store each as {{"input": text, "output": text}}')
    return pair[0], str(pair[1] or "")


def _number(row: Mapping[str, Any], column: str) -> float | None:
    cell = row.get(column)
    try:
        number = math.nan if cell is None or cell == "" else float(cell)
    except (TypeError, ValueError):
        raise BadRowError(f"column {column!r} holds {cell!r:.60}. Store a number") from None
    return number if math.isfinite(number) else None


def _limits(reward: Reward, row: Mapping[str, Any], *, mib_per_unit: float) -> Limits:
    seconds = reward.timeout_seconds or _number(row, "time_limit") or DEFAULT_TEST_SECONDS
    memory = reward.memory_mib or (_number(row, "memory_limit") or 0) * mib_per_unit or DEFAULT_MEMORY_MIB
    # An interpreter or the C++ runtime needs some memory before the program has used any.
    return Limits(
        time_seconds=min(seconds, MAX_TIME_SECONDS), memory_mib=int(min(max(memory, 64), MAX_MEMORY_MIB))
    )


def _grader_files(row: Mapping[str, Any]) -> dict[PurePosixPath, Any]:
    listed = structured(row["grader_files"], "grader_files") or ()
    try:
        return {PurePosixPath(name): text for name, text in dict(listed).items() if text}
    except (TypeError, ValueError):
        raise BadRowError(
            "column 'grader_files' is not a list of [name, content] pairs. Store it so"
        ) from None


def _communication(files: Mapping[PurePosixPath, str]) -> dict[str, Any]:
    text = next((text for path, text in files.items() if path.name == "grader_config.json"), "{}")
    config = structured(text, "grader_files")
    config |= structured(config.get("task_type_params"), "grader_files") or {}
    return {
        "processes": config.get(_COMMUNICATION + "num_processes") or 1,
        "io": "Stdio" if config.get(_COMMUNICATION + "user_io") == "std_io" else "Fifos",
    }


def _ioi_tests(reward: Reward, row: Mapping[str, Any], *, fetches: bool) -> list[tuple[str, str]]:
    inline = structured(row.get("test_cases"), "test_cases")
    if isinstance(inline, list | tuple):
        return [_pair(test) for test in inline]
    names = structured(row.get("test_names"), "test_names") or list(inline or ())
    if not names:
        return []
    if not inline and not reward.tests_path and _number(row, "year") is None:
        raise BadRowError("the row has neither `test_cases` nor a `year` to find its tests by. Add one")
    if not inline and not fetches:
        return [("", "")]
    known = inline or stored_tests.ioi(reward.tests_path, row.get("year"), str(row["id"]), names)
    if missing := [name for name in names if not known.get(name)]:
        raise BadRowError(
            f"test {missing[0]!r} of problem {row['id']!r} is missing. "
            "Put it in `test_cases` or under testsPath"
        )
    return [_pair(known[name]) for name in names]
