"""A programming problem as the sandbox takes it, and what all data formats share."""

import ast
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_api.grading import MAX_TEST_BYTES, MAX_TESTS, MIB, Case, Language, Limits, Suite
from grpo_api.rewards import DEFAULT_TEST_SECONDS, Reward
from grpo_trainer.rewards.code.fences import language_named

PART_BYTES = 16 * MIB
DEFAULT_MEMORY_MIB = 1024


class BadRowError(Exception):
    """The row is not in a format that we know. The message gives the cause and the fix."""


@dataclass(frozen=True)
class Problem:
    """The tests of one row, in parts that each fit in a request."""

    parts: tuple[Suite, ...]
    header: str | None = None
    """The problem's own C++ header, which the program must include."""
    score_places: int = 2
    names: frozenset[str] = frozenset()
    """The functions and classes that the tests ask of the program."""


def limits_of(reward: Reward) -> Limits:
    return Limits(
        time_seconds=reward.timeout_seconds or DEFAULT_TEST_SECONDS,
        memory_mib=reward.memory_mib or DEFAULT_MEMORY_MIB,
    )


def make_suites(tests: Sequence[tuple[str, str]], **options: Any) -> tuple[Suite, ...]:
    """Suites with these options that hold all the tests. No suite at all if a test is too large to send."""
    cases = [(given.encode(errors="replace"), wanted.encode(errors="replace")) for given, wanted in tests]
    if any(len(side) > MAX_TEST_BYTES for case in cases for side in case):
        return ()
    return tuple(Suite(tests=part, **options) for part in _parts(cases))


def _parts(cases: Sequence[tuple[bytes, bytes]]) -> Iterator[list[Case]]:
    part: list[Case] = []
    size = 0
    for given, wanted in cases:
        if part and (len(part) == MAX_TESTS or size + len(given) + len(wanted) > PART_BYTES):
            yield part
            part, size = [], 0
        part.append(Case(input=given, output=wanted))
        size += len(given) + len(wanted)
    if part:
        yield part


def structured(cell: Any, column: str) -> Any:
    """A cell's value. Text is read as JSON, or as the Python literal that pandas writes to CSV."""
    if not isinstance(cell, str):
        return None if isinstance(cell, float) and math.isnan(cell) else cell
    if not cell.strip():
        return None
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadRowError(
                f"column {column!r} holds text that is not JSON ({error}): {cell!r:.60}. "
                "Store the tests as an object or as JSON text"
            ) from None


def row_language(reward: Reward, row: Mapping[str, Any], tests: Any = None) -> str:
    """The language that the row's tests name, or else the row, or else the reward."""
    named = tests.get("language") if isinstance(tests, Mapping) else None
    default = "cpp" if reward.name == "cf_code" else "python"
    return language_named(str(named or row.get("language") or reward.language or default))


def runnable(language: str) -> Language:
    if language == "python":
        return "python"
    if language == "cpp":
        return "cpp"
    raise BadRowError(
        f"the language is {language!r}, but the sandbox runs python and cpp. "
        "Leave such rows out, or fix their `language`"
    )
