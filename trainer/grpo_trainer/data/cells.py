"""One row of a data set, and the ways in which a name finds a cell in it."""

import ast
import json
import math
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any

_ABSENT: Any = object()
# Python's parser takes hundreds of bytes for each character.
_MAX_LITERAL_CHARACTERS = 2**22


class BadCell(Exception):
    """A cell does not hold what its column should. The message gives the cause and the fix."""


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def without_nan(value: Any) -> Any:
    """The value with None for each NaN, which is how pandas writes a gap."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)


parse_json = json.JSONDecoder(strict=False, parse_constant=_constant).decode
"""Takes line ends within strings, and reads NaN as None."""


def unpacked(value: Any) -> Any:
    """Parses a cell that holds a list or an object as text, in JSON or as pandas writes it.

    Any other cell is returned as it is.
    """
    if not isinstance(value, str) or not (text := value.strip()).startswith(("[", "{")):
        return value
    try:
        return parse_json(text)
    except (ValueError, RecursionError):
        if len(text) > _MAX_LITERAL_CHARACTERS:
            return value
    try:
        with warnings.catch_warnings(action="ignore"):  # of LaTeX, as unknown escapes
            return parse_json(json.dumps(ast.literal_eval(text)))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def spellings(name: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that differ from `name` at most in letter case."""
    folded = name.casefold()
    return [each for each in names if each.casefold() == folded]


def _key(name: str, names: Collection[str]) -> str | None:
    if name in names:
        return name
    found = spellings(name, names)
    return found[0] if len(found) == 1 else None


def _find(values: Mapping[str, Any], name: str) -> Any:
    if (key := _key(name, values.keys())) is not None:
        return values[key]
    for dot in (at for at, character in enumerate(name) if character == "."):
        key = _key(name[:dot], values.keys())
        inner = None if key is None else unpacked(values[key])
        if isinstance(inner, dict) and (found := _find(inner, name[dot + 1 :])) is not _ABSENT:
            return found
    return _ABSENT


class Row(dict[str, Any]):
    """The cells of a row, under the names that the file gives them.

    `row[name]`, `row.get(name)` and `name in row` also find a column in another letter case, unless two
    fit, and `a.b` within the column `a`. A name in `optional` gives None in a row that lacks it.
    """

    def __init__(self, cells: Any = (), optional: Collection[str] = ()) -> None:
        super().__init__(cells)
        self._optional = optional

    def get(self, name: str, default: Any = None, /) -> Any:
        found = _find(self, name) if isinstance(name, str) else _ABSENT
        if found is _ABSENT:
            return None if name in self._optional else default
        return found

    def __contains__(self, name: Any) -> bool:
        return self.get(name, _ABSENT) is not _ABSENT

    def __missing__(self, name: str) -> Any:
        if (found := self.get(name, _ABSENT)) is _ABSENT:
            raise KeyError(name)
        return found
