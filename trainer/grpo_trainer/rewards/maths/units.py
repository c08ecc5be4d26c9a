"""Reads the words that follow a number, as in `3 million square feet`, and compares units of measure."""

from collections import Counter
from fractions import Fraction

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.tokens import Cursor
from grpo_trainer.rewards.maths.values import Unit, UnreadableError

PERCENT: Unit = frozenset({("%", Fraction(1))})
DEGREE: Unit = frozenset({("degree", Fraction(1))})

_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_COMPOUNDS = {"mph": ("mi", "h"), "kph": ("km", "h")}
_TEMPERATURES = {"celsius", "fahrenheit"}
_CALENDAR = {"day", "week", "month", "yr"}


def read_unit(cursor: Cursor) -> tuple[int, Unit]:
    """Moves past the words at the cursor. Returns the factor that they stand for, and their unit."""
    is_bracketed = cursor.peek(1).kind == "word" and cursor.take("(")
    words = _words_with_powers(cursor)
    if is_bracketed:
        cursor.expect(")")
    scale, has_unit = 1, False
    for index, (word, _) in enumerate(words):
        lower = word.lower()
        is_unit = (lower == "times" and index == len(words) - 1) or (lower in _POWER_AFTER and has_unit)
        if lower in vocabulary.NUMBERS or (lower in vocabulary.QUALIFIERS and not is_unit):
            raise UnreadableError(f"{word} changes the number")
        scale *= vocabulary.SCALES.get(lower.removesuffix("s"), 1)
        has_unit = has_unit or vocabulary.unit(word) is not None
    directions = {vocabulary.DIRECTIONS.get(word.lower()) for word, _ in words}
    return scale, _unit_of(words) | {(direction, Fraction(0)) for direction in directions if direction}


def _words_with_powers(cursor: Cursor) -> list[tuple[str, Fraction]]:
    """The words, with "per" in place of a slash."""
    words, brackets = [], 0
    is_joined = False
    while is_joined or cursor.peek().kind == "word" or cursor.peek().text == "%":
        words.append((cursor.advance().text, _power(cursor)))
        if brackets and cursor.take(")"):
            brackets -= 1
        opens = cursor.peek().text == "/" and cursor.peek(1).text == "("
        following = cursor.peek(2 if opens else 1)
        is_joined = cursor.peek().text in ("/", "*", ".", "-") and vocabulary.is_part_of_unit(following.text)
        if is_joined and cursor.advance().text == "/":
            words.append(("per", Fraction(1)))
            if cursor.take("("):
                brackets += 1
    return words


def _power(cursor: Cursor) -> Fraction:
    if not cursor.take("^"):
        return Fraction(1)
    closing = {"{": "}", "(": ")"}.get(cursor.take("{", "(") or "")
    written = (cursor.take("-") or "") + cursor.advance().text
    while closing and not cursor.take(closing):
        written += cursor.advance().text
    try:
        return Fraction(written if written.strip("-./0123456789") == "" else "")
    except ValueError:
        raise UnreadableError(f"{written} is not the power of a unit") from None


def _unit_of(words: list[tuple[str, Fraction]]) -> Unit:
    """Words that are no unit, such as "apples", count only if they have a power."""
    factors: list[tuple[str, Fraction]] = []
    sign, next_power, has_ended = 1, 1, False
    for word, power in words:
        lower, name = word.lower(), vocabulary.unit(word)
        # In "5 m in total" and "5 hours a day", the unit is the first word alone.
        has_ended = has_ended or (lower == "in" and bool(factors) and sign > 0)
        if lower == "per":
            sign = -1
        elif lower in _POWER_BEFORE:
            next_power = _POWER_BEFORE[lower]
        elif lower in _POWER_AFTER and factors:
            factors[-1] = (factors[-1][0], factors[-1][1] * _POWER_AFTER[lower])
        elif name in _COMPOUNDS:
            factors += zip(_COMPOUNDS[name], (power, -power), strict=True)
        elif (name and not has_ended) or power * next_power != 1:
            factors.append((name or lower.removesuffix("s"), sign * power * next_power))
            next_power = 1
        else:
            has_ended = bool(factors)
    if any(name in _TEMPERATURES for name, _ in factors):
        factors = [factor for factor in factors if factor[0] != "degree"]
    # Nothing is cancelled: mg/mg is not the absence of a unit.
    return frozenset((name, power * count) for (name, power), count in Counter(factors).items())


def units_agree(one: Unit, other: Unit) -> bool:
    """Whether the two can be one unit. Either may be left out, or said in less detail."""
    directions = [frozenset(factor for factor in unit if not factor[1]) for unit in (one, other)]
    if not (directions[0] <= directions[1] or directions[1] <= directions[0]):
        return False
    one, other = one - directions[0], other - directions[1]
    if not one or not other:
        return True
    if DEGREE in (one, other):
        return all(name in {"degree", *_TEMPERATURES} and power == 1 for name, power in one | other)
    # "18 dollars" is also said as "18 dollars per day".
    is_rate = all(name in _CALENDAR and power == -1 for name, power in one ^ other)
    return is_rate and (one <= other or other <= one)
