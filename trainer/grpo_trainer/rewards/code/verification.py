"""Reads the tests of code, binary_code and weighted_binary_code_reward, in the usual data sets' formats."""

from collections.abc import Mapping
from typing import Any, Literal

from grpo_api.grading import Comparison
from grpo_api.rewards import Reward
from grpo_trainer.rewards.code.calls import read_calls
from grpo_trainer.rewards.code.problems import (
    BadRowError,
    Problem,
    limits_of,
    make_suites,
    row_language,
    runnable,
    structured,
)

_FORMAT = (
    'Store {"test_cases": [{"input": "1 2\\n", "output": "3\\n"}, ...]}, a list of assertions, '
    "a `check` function or a pytest file"
)
_PAIRED_KEYS = (("inputs", "outputs"), ("input", "output"), ("stdin", "stdout"))
_STDIN_TYPES = (None, "", "stdin_stdout", "stdin", "stdio")
_CALL_TYPES = ("function_call", "functional", "function")


def read_problem(reward: Reward, row: Mapping[str, Any], *, stop_early: bool) -> Problem:
    column = reward.data_column or ""
    info = structured(row[column], column)
    tests = _tests(info, column)
    if not tests:
        return Problem(())
    function = _function(info, tests, row, column)
    language = runnable(row_language(reward, row, info))
    if function and language != "python":
        raise BadRowError("function-call tests need the language python. Use standard input for cpp")
    mode = reward.comparison or "Lines"
    if function:
        pairs, unwraps = read_calls(
            tests,
            is_paired=isinstance(info, Mapping) and bool(info.get("inputs")),
            is_functional=any(_type(test) == "functional" for test in tests),
            is_strict=mode == "LiveCodeBench",
        )
    else:
        pairs, unwraps = [(_text(test["input"]), _text(test["output"])) for test in tests], False
    # Starter code such as LeetCode's uses List and the like without importing them.
    preamble: bool | Literal["Verl"] = False
    if language == "python" and mode == "LiveCodeBench":
        preamble = True
    elif language == "python" and function:
        preamble = "Verl"
    return Problem(
        make_suites(
            pairs,
            language=language,
            function=function,
            preamble=preamble,
            limits=limits_of(reward),
            comparison=Comparison(mode=mode, float_tolerance=reward.float_tolerance or 0, unwraps=unwraps),
            stop_at_first_failure=stop_early,
        ),
        names=frozenset([function] if function else ()),
    )


def _tests(info: Any, column: str) -> list[Mapping[str, Any]]:
    tests = info
    if isinstance(info, Mapping):
        # Arrow gives every row the fields of all rows, as None.
        fields = {name: value for name, value in info.items() if value is not None}
        paired = next((names for names in _PAIRED_KEYS if names[0] in fields), ())
        if paired and "test_cases" not in fields:
            tests = _paired(fields[paired[0]], fields.get(paired[1]), column)
        elif "test_cases" in info or not fields:
            tests = structured(fields.get("test_cases"), column)
        else:
            raise BadRowError(f"column {column!r} has no test_cases, only {', '.join(fields)}. {_FORMAT}")
    if tests is None:
        return []
    if not isinstance(tests, list | tuple):
        raise BadRowError(f"column {column!r} holds {tests!r:.60}, not a list of tests. {_FORMAT}")
    for number, test in enumerate(tests, 1):
        if not (isinstance(test, Mapping) and "input" in test and "output" in test and _has_data(test)):
            raise BadRowError(
                f"test {number} of column {column!r} is {test!r:.60}, with no input or output. {_FORMAT}"
            )
        if _type(test) not in (*_STDIN_TYPES, *_CALL_TYPES):
            raise BadRowError(
                f"test {number} of column {column!r} has the type {_type(test)!r}. "
                "Use stdin_stdout or function_call"
            )
    return list(tests)


def _paired(inputs: Any, outputs: Any, column: str) -> list[dict[str, Any]]:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise BadRowError(
            f"the inputs and outputs of column {column!r} are not lists of one length. {_FORMAT}"
        )
    return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]


def _has_data(test: Mapping[str, Any]) -> bool:
    return test["input"] is not None or test["output"] is not None


def _type(test: Mapping[str, Any]) -> Any:
    return test.get("type") or test.get("testtype")


def _function(info: Any, tests: list[Mapping[str, Any]], row: Mapping[str, Any], column: str) -> str | None:
    """The name of the function to call, or None for tests on standard input."""
    calls = [_type(test) in _CALL_TYPES for test in tests]
    if not any(calls) and any(map(_type, tests)):
        return None
    places = [*tests, info]
    if any(calls):
        places += [row, structured(row.get("metadata"), "metadata")]
    names = {
        str(place[key])
        for place in places
        for key in ("fn_name", "func_name")
        if isinstance(place, Mapping) and place.get(key)
    }
    if len(names) > 1 or (any(calls) and not (names and all(calls))):
        raise BadRowError(
            f"the tests of column {column!r} must all call one function, and they name "
            f"{', '.join(sorted(names)) or 'none'}. Give each the type function_call and the same fn_name"
        )
    return names.pop() if names else None


def _text(value: Any) -> str:
    if isinstance(value, Mapping) and (stream := {"stdin", "stdout"} & set(value)):
        return _text(value[min(stream)])
    if isinstance(value, list | tuple):
        return "".join(f"{_text(line)}\n" for line in value)
    if isinstance(value, Mapping | bytes):
        raise BadRowError(f"a test holds {value!r:.60} where text is expected. {_FORMAT}")
    return "" if value is None else str(value)
