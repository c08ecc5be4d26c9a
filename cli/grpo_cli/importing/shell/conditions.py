"""Decides the tests of `[ ]` and `[[ ]]` that compare texts or numbers."""

import operator
import re
from collections.abc import Sequence

_NUMBERS = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}


def holds(words: Sequence[str]) -> bool | None:
    """None for a test that is not decided here, such as one of a file or against a pattern."""
    for sign, decisive in (("||", True), ("&&", False)):
        if sign in words and "(" not in words:
            at = words.index(sign)
            sides = {holds(words[:at]), holds(words[at + 1 :])}
            return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case [first, "=" | "==" | "!=" as sign, second] if not re.search(r"[*?\[]", second):
            return (first == second) == (sign != "!=")
        case [first, sign, second] if sign in _NUMBERS:
            if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", each) for each in (first, second)):
                return bool(_NUMBERS[sign](int(first), int(second)))
        case ["!", *rest]:
            return None if (result := holds(rest)) is None else not result
        case ["-z", text]:
            return not text
        case ["-n", text] | [text]:
            return bool(text)
    return None
