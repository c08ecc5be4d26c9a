"""Reads tests that call a function, under the conventions of APPS, TACO, verl and LiveCodeBench."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from grpo_trainer.rewards.code.problems import BadRowError, structured

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,99}")

# Where a dict lies among the arguments: the argument's position, and how deep inside it.
_Place = tuple[int, int]


def read_calls(
    tests: Sequence[Mapping[str, Any]], *, is_paired: bool, is_functional: bool, is_strict: bool
) -> tuple[list[tuple[str, str]], bool]:
    """Each test as a JSON array of arguments and a JSON result, and whether the results may be wrapped.

    `is_paired` is the form with `inputs` and `outputs`, and `is_functional` is LiveCodeBench's type of test.
    Text in either has an argument on each line. `is_strict` takes text as LiveCodeBench does, as it stands.
    """
    calls, results = [], []
    for test in tests:
        given, wanted = test["input"], test["output"]
        if isinstance(given, str):
            given = _arguments(given, by_line=is_paired or is_functional)
            wanted = _json_or_text(wanted) if isinstance(wanted, str) else wanted
        calls.append(given if isinstance(given, list | tuple) else [given])
        results.append(wanted)
    is_literal = (is_strict or is_functional) and all(isinstance(test["input"], str) for test in tests)
    # APPS and TACO wrap every result in a list of one. So does a function that always returns one item.
    unwraps = not is_literal and all(isinstance(result, list) and len(result) == 1 for result in results)
    try:
        places = _places_of_integer_keys(calls, results) if is_paired and not is_literal else set()
        encoded = [
            json.dumps(
                [_with_keys(argument, (position, 0), places) for position, argument in enumerate(call)]
            )
            for call in calls
        ]
        return list(zip(encoded, map(json.dumps, results), strict=True)), unwraps
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRowError(f"a function-call test is not JSON ({error}). Store only JSON values") from None


def _arguments(text: str, *, by_line: bool) -> list[Any]:
    if not by_line and isinstance(whole := _json_or_text(text), list):
        return whole
    return [_json_or_text(line) for line in text.split("\n") if line.strip()]


def _json_or_text(text: str) -> Any:
    try:
        return structured(text, "") if text.strip() else text
    except BadRowError:
        return text


def _walk(value: Any, depth: int = 0) -> Iterator[tuple[Any, int]]:
    """The dicts and strings in a value, with their depth. Keys are left out."""
    if isinstance(value, dict | str):
        yield value, depth
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, int | float):
                yield from _walk(item, depth + 1)


def _places_of_integer_keys(calls: Sequence[Sequence[Any]], results: Sequence[Any]) -> set[_Place]:
    """JSON has only strings as keys. They stand for integers where they spell integers in every test.

    verl reads a lone argument so. Other dicts are read so unless the tests hold numbers as strings elsewhere.
    """
    keys: dict[_Place, set[Any]] = defaultdict(set)
    for call in calls:
        for position, argument in enumerate(call):
            for value, depth in _walk(argument):
                if isinstance(value, dict):
                    keys[position, depth].update(value)
    places = {place for place, found in keys.items() if all(map(_spells_integer, found))}
    if places and any(_spells_integer(value) for value, _ in _walk([calls, results])):
        return places & {(0, 0)} if all(len(call) == 1 for call in calls) else set()
    return places


def _spells_integer(value: object) -> bool:
    return isinstance(value, str) and bool(_INTEGER.fullmatch(value))


def _with_keys(value: Any, place: _Place, integer_places: set[_Place]) -> Any:
    """The value with each dict whose keys JSON would change in the form `{"$items": pairs}`."""
    inside = (place[0], place[1] + 1)
    if isinstance(value, list | tuple):
        return [
            _with_keys(item, inside, integer_places) if isinstance(item, dict | list | tuple) else item
            for item in value
        ]
    if not isinstance(value, dict):
        return value
    items = {
        int(key) if place in integer_places else key: _with_keys(item, inside, integer_places)
        for key, item in value.items()
    }
    if any(isinstance(key, tuple) for key in items):
        raise TypeError("a key is a tuple")
    if all(isinstance(key, str) for key in items) and items.keys() != {"$items"}:
        return items
    return {"$items": list(items.items())}
