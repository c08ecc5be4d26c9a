"""Decides whether an answer says the same as the gold one."""

import functools
from collections.abc import Iterable, Sequence

import sympy
from sympy.core.function import AppliedUndef

from grpo_trainer.rewards.maths import numeric
from grpo_trainer.rewards.maths.values import (
    Choice,
    Combined,
    Congruence,
    Expr,
    Ordered,
    Quantity,
    Relation,
    Unordered,
    Value,
    Words,
)

# A decimal stands for a number with no exact decimal form only if it shows this many digits of it.
_SIGNIFICANT_DIGITS = 6
_PLACES = 4

_FLIPPED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "=": "=", "!=": "!="}
# Unknowns that have their place in a point, in whatever order they are given.
_COORDINATES = (set("xyz"), set("abcd"))
_SET_OPERATORS = {r"\cup": sympy.Union, r"\cap": sympy.Intersection, r"\setminus": sympy.Complement}


def equal(gold: Value, answer: Value) -> bool:
    if gold == answer:
        return True
    gold, answer = _single(gold), _single(answer)
    match gold, answer:
        case Choice(), Choice():
            return gold.letter == answer.letter
        case (Choice(letter, value), other) | (other, Choice(letter, value)):
            return letter == other or equal(value, other)
        case Congruence(), Congruence():
            return (gold.modulus, gold.reduced) == (answer.modulus, answer.reduced)
        case Congruence(), _:
            # `n ≡ 3 (mod 7)` stands for many numbers, and 3 is only one of them.
            return not gold.has_unknown and equal(_listed(gold.reduced), answer)
        case _, Congruence():
            # Not reduced: `100 mod 7` is the question still.
            return equal(gold, _listed(answer.residues))
        case Quantity(), Quantity():
            return _equal_quantities(gold, answer)
        case (Words(text), Quantity(expr)) | (Quantity(expr), Words(text)):
            return text == str(expr).lower()
        case Words(), Words():
            return gold == answer
        case Ordered(), Ordered():
            return _equal_brackets(gold, answer) and _in_order(gold.items, answer.items)
        case (Ordered("()" | "[]", items), Quantity(expr)) | (Quantity(expr), Ordered("()" | "[]", items)):
            return bool(expr.is_Matrix) and 1 in expr.shape and _in_order(items, [*map(Quantity, expr)])
        case Relation(), Relation() if _equal_relations(gold, answer):
            return True
        case (Relation() as relation, other) | (other, Relation() as relation) if not isinstance(
            other, Relation
        ):
            if any(equal(stated, other) for stated in _stated_values(relation)):
                return True
        case (Unordered() as names, Ordered() as point) | (Ordered() as point, Unordered() as names):
            if _names_several(names):
                return (
                    point.brackets == "()" and not names.either and _in_order(_as_point(names), point.items)
                )
        case Unordered(), Unordered():
            # Against `x = 1, y = 2`, only the order of `1, 2` tells which is which.
            by_position = _names_several(gold) != _names_several(answer) and _names_several(gold)
            if (_in_order if by_position else _in_any_order)(gold.items, answer.items):
                return True
    return _equal_real_sets(gold, answer)


def _single(value: Value) -> Value:
    """`{5}` and `0.5 or 1/2` each give one answer."""
    if isinstance(value, Unordered) and value.items:
        first, *others = value.items
        if not others or (value.either and all(equal(first, other) for other in others)):
            return _single(first)
    return value


def _listed(numbers: Iterable[int]) -> Unordered:
    return Unordered(tuple(Quantity(sympy.Integer(number)) for number in numbers))


def _as_point(names: Unordered) -> Sequence[Value]:
    named = {str(unknown): item for item in names.items for unknown in _unknowns(item)}
    has_places = len(named) == len(names.items) and any(named.keys() <= known for known in _COORDINATES)
    return [named[name] for name in sorted(named)] if has_places else names.items


def _in_order(gold: Sequence[Value], answer: Sequence[Value]) -> bool:
    return len(gold) == len(answer) and all(map(equal, gold, answer))


def _in_any_order(gold: Sequence[Value], answer: Sequence[Value]) -> bool:
    if len(gold) != len(answer):
        return False
    unmatched = list(answer)
    for item in gold:
        index = next((index for index, other in enumerate(unmatched) if equal(item, other)), None)
        if index is None:
            return False
        del unmatched[index]
    return True


def _equal_brackets(gold: Ordered, answer: Ordered) -> bool:
    """With two items, brackets tell which ends of an interval are closed. With more, they are style."""
    kinds = {gold.brackets, answer.brackets}
    return len(kinds) == 1 or (len(gold.items) > 2 and kinds == {"()", "[]"})


def _equal_quantities(gold: Quantity, answer: Quantity) -> bool:
    if gold.unit and answer.unit and gold.unit != answer.unit:
        return False
    if numeric.same(gold.expr, answer.expr) or _approximates(gold, answer) or _approximates(answer, gold):
        return True
    for percentage, plain in ((gold, answer), (answer, gold)):
        if percentage.unit == "%" and plain.unit is None:
            return numeric.same(percentage.expr / 100, plain.expr)
    return False


def _approximates(decimal: Quantity, exact: Quantity) -> bool:
    places = decimal.places or 0
    if places < _PLACES or abs(decimal.expr) * 10**places < 10 ** (_SIGNIFICANT_DIGITS - 1):
        return False
    has_decimal_form = getattr(exact.expr, "is_Rational", False) and (
        pow(10, exact.expr.q.bit_length(), exact.expr.q) == 0
    )
    return not has_decimal_form and numeric.rounds_to(exact.expr, decimal.expr, places)


def _is_name(value: Value) -> bool:
    if isinstance(value, Ordered):
        return all(map(_is_name, value.items))
    return isinstance(value, Words) or (isinstance(value, Quantity) and value.is_name)


def _names_several(listed: Unordered) -> bool:
    """Whether the list gives values to different unknowns, as `x = 1, y = 2` does."""
    names = {item.sides[0] for item in listed.items if isinstance(item, Relation) and _stated_values(item)}
    return len(names) == len(listed.items) > 1


def _stated_values(relation: Relation) -> Sequence[Value]:
    """The value that `x = 1/2 = 0.5` or `3 + 4 = 7` arrives at, in each spelling. An equation has none."""
    if not set(relation.operators) <= {"=", "≈", r"\in"}:
        return ()
    first, last = relation.sides[0], relation.sides[-1]
    if not _is_name(first):
        return relation.sides if all(_agrees(side, last) for side in relation.sides) else ()
    if isinstance(first, Quantity) and isinstance(last, Quantity):
        is_defined = isinstance(first.expr, AppliedUndef) or first.expr.is_Symbol
        if not is_defined and (last.expr == 0 or last.expr.free_symbols):
            return ()
    return [side for side in relation.sides[1:] if _agrees(side, last)]


def _agrees(side: Value, last: Value) -> bool:
    if isinstance(side, Quantity) and isinstance(last, Quantity) and last.places:
        return numeric.rounds_to(side.expr, last.expr, last.places)
    return equal(side, last)


def _equal_relations(gold: Relation, answer: Relation) -> bool:
    if gold.operators == answer.operators and _in_order(gold.sides, answer.sides):
        return True
    if _is_name(gold.sides[0]) and equal(gold.sides[0], answer.sides[0]):
        values = _stated_values(answer)
        if any(equal(stated, value) for stated in _stated_values(gold) for value in values):
            return True
    flipped = tuple(_FLIPPED.get(operator) for operator in reversed(answer.operators))
    if gold.operators == flipped and _in_order(gold.sides, answer.sides[::-1]):
        return True
    match gold, answer:
        case (
            Relation((Quantity(a), Quantity(b)), (operator,)),
            Relation((Quantity(c), Quantity(d)), (other,)),
        ) if not any(side.is_Matrix for side in (a, b, c, d)):
            # `2x = 10` is the question still, not the answer `x = 5`.
            is_solved = a.is_Symbol and not b.free_symbols
            if is_solved or not (a - b).free_symbols:
                return False
            factor = numeric.factor_between(a - b, c - d)
            return factor is not None and operator == (_FLIPPED.get(other) if factor.is_negative else other)
    return False


def _equal_real_sets(gold: Value, answer: Value) -> bool:
    """Compares intervals, their unions and solved inequalities as sets of real numbers."""
    if len(_unknowns(gold) | _unknowns(answer)) > 1:
        return False
    sets = _real_set(gold), _real_set(answer)
    if sets[0] is None or sets[1] is None or any(isinstance(found, sympy.FiniteSet) for found in sets):
        return False
    pieces = [_pieces(found) for found in sets]
    return len(pieces[0]) == len(pieces[1]) and all(
        one[2:] == other[2:] and all(map(numeric.same, one[:2], other[:2]))
        for one, other in zip(*pieces, strict=True)
    )


def _unknowns(value: Value) -> set[Expr]:
    if isinstance(value, Unordered):
        return {unknown for item in value.items for unknown in _unknowns(item)}
    sides = value.sides if isinstance(value, Relation) else ()
    return {side.expr for side in sides if isinstance(side, Quantity) and side.expr.is_Symbol}


def _pieces(numbers: Expr) -> list[tuple[Expr, Expr, bool, bool]]:
    """The ends of each interval or point, and whether they are open, from left to right."""
    pieces = []
    for part in numbers.args if isinstance(numbers, sympy.Union) else [numbers]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        else:
            pieces += [(point, point, False, False) for point in part]
    return sorted(pieces, key=lambda piece: piece[0])


def _real(value: Value) -> Expr | None:
    is_number = isinstance(value, Quantity) and getattr(value.expr, "is_number", False)
    return value.expr if isinstance(value, Quantity) and is_number and value.expr.is_extended_real else None


def _real_set(value: Value) -> Expr | None:
    match value:
        case Ordered("()" | "(]" | "[)" | "[]" as brackets, (first, second)):
            start, end = _real(first), _real(second)
            if start is not None and end is not None and start < end:
                return sympy.Interval(start, end, brackets[0] == "(", brackets[1] == ")")
        case Combined(operator, left, right):
            parts = [_real_set(left), _real_set(right)]
            return None if None in parts else _SET_OPERATORS[operator](*parts)
        case Unordered(items, either):
            if all(_real(item) is not None for item in items):
                return sympy.FiniteSet(*map(_real, items))
            parts = [_real_set(item) for item in items]
            if None not in parts and (either or all(isinstance(item, Relation) for item in items)):
                # `x > 1, x < 3` means both, and `x < 1, x > 3` either.
                both = sympy.Intersection(*parts)
                return sympy.Union(*parts) if either or both.is_empty else both
        case Relation((name, members), (r"\in",)) if _is_name(name):
            return _real_set(members)
        case Relation(sides, operators) if len(_unknowns(value)) == 1:
            parts = list(map(_solutions, sides, operators, sides[1:]))
            return None if None in parts else functools.reduce(sympy.Intersection, parts)
    return None


def _solutions(left: Value, operator: str, right: Value) -> Expr | None:
    """The numbers that meet `x < 2` or `2 < x`. An inequality that is not yet solved gives None."""
    if _real(left) is not None:
        left, operator, right = right, _FLIPPED.get(operator, operator), left
    bound = _real(right)
    if bound is None or not (isinstance(left, Quantity) and left.expr.is_Symbol):
        return None
    below, above = sympy.Interval.open(-sympy.oo, bound), sympy.Interval.open(bound, sympy.oo)
    at = sympy.FiniteSet(bound)
    return {"<": below, ">": above, "<=": below | at, ">=": above | at, "=": at, "!=": below | above}.get(
        operator
    )
