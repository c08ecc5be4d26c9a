"""Decides whether an output is the expected one. Runs in the router, outside the jail.

An output is hostile, so the memory spent on it is kept in proportion to the expected one.
"""

import json
import re
from decimal import Decimal, InvalidOperation
from typing import Any

from grpo_api.grading import Comparison

_NUMBER = re.compile(rb"[-+]?(?:\d++(?:\.\d*+)?|\.\d++)(?:[eE][-+]?\d{1,6})?")
_INTEGER = re.compile(rb"[-+]?\d++")


def output_matches(actual: bytes, expected: bytes, how: Comparison) -> bool:
    if actual == expected:
        return True
    if how.mode == "Tokens":
        return _words_match(actual, expected, how)
    trim = bytes.strip if how.mode == "LiveCodeBench" else bytes.rstrip
    wanted = trim(expected).split(b"\n")
    given = trim(actual).split(b"\n", len(wanted))
    return len(given) == len(wanted) and all(
        line == goal or _line_matches(trim(line), trim(goal), how)
        for line, goal in zip(given, wanted, strict=True)
    )


def _line_matches(line: bytes, goal: bytes, how: Comparison) -> bool:
    if line == goal:
        return True
    if how.float_tolerance and _words_match(line, goal, how):
        return True
    if how.mode != "LiveCodeBench":
        return False
    wanted = [_decimal(word) for word in goal.split()]
    return None not in wanted and wanted == [_decimal(word) for word in line.split(None, len(wanted))]


def _words_match(actual: bytes, expected: bytes, how: Comparison) -> bool:
    wanted = expected.split()
    given = actual.split(None, len(wanted))
    if given == wanted or not how.float_tolerance:
        return given == wanted
    return len(given) == len(wanted) and all(
        word == goal or _words_are_close(word, goal, how.float_tolerance)
        for word, goal in zip(given, wanted, strict=True)
    )


def _words_are_close(word: bytes, goal: bytes, tolerance: float) -> bool:
    if not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(goal)):
        return False
    # A count or a remainder that is off by one is wrong, however large it is.
    if _INTEGER.fullmatch(goal):
        return _decimal(word) == _decimal(goal)
    return _is_close(float(word), float(goal), tolerance)


def _decimal(word: bytes) -> Decimal | None:
    try:
        return Decimal(word.decode()) if _NUMBER.fullmatch(word) else None
    except InvalidOperation:
        return None


def _is_close(value: float, goal: float, tolerance: float) -> bool:
    error = abs(value - goal)
    return error != float("inf") and error <= tolerance * max(1.0, abs(goal))


def parse_value(text: bytes) -> Any:
    """Reads JSON, or raises ValueError. Integers become decimals, which have no limit on their digits."""
    try:
        return json.loads(text, parse_int=Decimal)
    except RecursionError as error:
        raise ValueError("nested too deeply") from error


def value_matches(actual: bytes, expected: bytes, how: Comparison) -> bool:
    """Compares two JSON texts."""
    # No spelling of the same value is this much longer.
    if len(actual) > 16 * len(expected) + 4096:
        return False
    try:
        value, goal = parse_value(actual), parse_value(expected)
    except ValueError:
        return False
    if how.unwraps and isinstance(goal, list) and len(goal) == 1 and _is_equal(value, goal[0], how):
        return True
    return _is_equal(value, goal, how)


def _is_equal(value: Any, goal: Any, how: Comparison) -> bool:
    pairs = [(value, goal)]
    while pairs:
        value, goal = pairs.pop()
        if isinstance(goal, list):
            if not isinstance(value, list) or len(value) != len(goal):
                return False
            pairs += zip(value, goal, strict=True)
        elif isinstance(goal, dict):
            if not isinstance(value, dict) or value.keys() != goal.keys():
                return False
            pairs += ((value[key], goal[key]) for key in goal)
        elif not _scalar_matches(value, goal, how):
            return False
    return True


def _scalar_matches(value: object, goal: object, how: Comparison) -> bool:
    if isinstance(value, bool) != isinstance(goal, bool) and how.mode != "LiveCodeBench":
        return False
    if value == goal:
        return True
    if isinstance(goal, float) and isinstance(value, float | Decimal):
        if goal != goal:
            return value != value
        return bool(how.float_tolerance) and _is_close(float(value), goal, how.float_tolerance)
    return False
