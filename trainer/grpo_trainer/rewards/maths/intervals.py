"""Compares intervals, their unions and solved inequalities as sets of real numbers."""

import functools
import itertools

import sympy

from grpo_trainer.rewards.maths import numeric
from grpo_trainer.rewards.maths.units import units_agree
from grpo_trainer.rewards.maths.values import (
    FLIPPED,
    Combined,
    Expr,
    Ordered,
    Quantity,
    Relation,
    Unordered,
    Value,
    as_real,
    is_name,
    units_in,
    unknowns_in,
)

_SET_OPERATORS = {r"\cup": sympy.Union, r"\cap": sympy.Intersection, r"\setminus": sympy.Complement}


def equal_real_sets(gold: Value, answer: Value) -> bool:
    if len(unknowns_in(gold) | unknowns_in(answer)) > 1 or not units_agree(units_in(gold), units_in(answer)):
        return False
    sets = _real_set(gold), _real_set(answer)
    if sets[0] is None or sets[1] is None or any(isinstance(found, sympy.FiniteSet) for found in sets):
        return False
    pieces = [_pieces(found) for found in sets]
    return 0 < len(pieces[0]) == len(pieces[1]) and all(
        one[2:] == other[2:] and all(map(numeric.same, one[:2], other[:2]))
        for one, other in zip(*pieces, strict=True)
    )


def _pieces(numbers: Expr) -> list[tuple[Expr, Expr, bool, bool]]:
    """The ends of each interval or point, and whether they are open, from left to right."""
    pieces = []
    for part in numbers.args if isinstance(numbers, sympy.Union) else [numbers]:
        if isinstance(part, sympy.Interval):
            pieces.append((part.start, part.end, bool(part.left_open), bool(part.right_open)))
        else:
            pieces += [(point, point, False, False) for point in part]
    return sorted(pieces, key=lambda piece: piece[0])


def _real_set(value: Value) -> Expr | None:
    match value:
        case Ordered("()" | "(]" | "[)" | "[]" as brackets, (first, second)):
            start, end = as_real(first), as_real(second)
            if start is not None and end is not None and start < end:
                return sympy.Interval(start, end, brackets[0] == "(", brackets[1] == ")")
        case Combined(operator, left, right):
            parts = [_real_set(left), _real_set(right)]
            return None if None in parts else _SET_OPERATORS[operator](*parts)
        case Unordered(items, either):
            if all(as_real(item) is not None for item in items):
                return sympy.FiniteSet(*map(as_real, items))
            parts = [_real_set(item) for item in items]
            if None not in parts and (either or all(isinstance(item, Relation) for item in items)):
                # `x > 1, x < 3` means both, and `x < 1, x > 3` either.
                both = sympy.Intersection(*parts)
                # `(1, 5) or (2, 4)` are two points: as intervals, one would say nothing.
                is_apart = all(sympy.Intersection(*two).is_empty for two in itertools.combinations(parts, 2))
                if not is_apart and not all(isinstance(item, Relation) for item in items):
                    return None
                combined = sympy.Union(*parts) if either or both.is_empty else both
                return None if len(parts) > 1 and combined in parts else combined
        case Relation((name, members), (r"\in",)) if is_name(name):
            return _real_set(members)
        case Relation(sides, operators) if len(unknowns_in(value)) == 1:
            parts = list(map(_solutions, sides, operators, sides[1:]))
            return None if None in parts else functools.reduce(sympy.Intersection, parts)
    return None


def _solutions(left: Value, operator: str, right: Value) -> Expr | None:
    """The numbers that meet `x < 2` or `2 < x`. An inequality that is not yet solved gives None."""
    if as_real(left) is not None:
        left, operator, right = right, FLIPPED.get(operator, operator), left
    bound = as_real(right)
    if bound is None or not (isinstance(left, Quantity) and left.expr.is_Symbol):
        return None
    below, above = sympy.Interval.open(-sympy.oo, bound), sympy.Interval.open(bound, sympy.oo)
    at = sympy.FiniteSet(bound)
    return {"<": below, ">": above, "<=": below | at, ">=": above | at, "=": at, "!=": below | above}.get(
        operator
    )
