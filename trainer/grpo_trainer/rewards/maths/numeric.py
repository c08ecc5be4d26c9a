"""Decides whether two formulas are equal, by exact arithmetic or else to a hundred digits."""

import random
from collections.abc import Iterator

import sympy
from sympy.core.function import AppliedUndef

from grpo_trainer.rewards.maths.values import Expr

_DIGITS = 100
_MAX_DIGITS = 3000
_GUARD_DIGITS = 20
# Where variables are tried: below and above 1, far out, and on both sides of 0.
_RANGES = ((0, 1), (1, 4), (0, 9), (20, 90), (-1, 0), (-9, -1), (-5, 5), (-5, 5))
# Formulas that move in steps may differ only at whole numbers, or only far out.
_WHOLE_NUMBERS = (*range(1, 13), 97, 360, 1001)
_COUNTS = ("k", "m", "n", "N")


def same(left: Expr, right: Expr) -> bool:
    """Whether the two are equal wherever both are defined. The tolerance is relative, never absolute."""
    if left == right:
        return True
    if left.is_Matrix or right.is_Matrix:
        shapes = [getattr(side, "shape", None) for side in (left, right)]
        return shapes[0] == shapes[1] and all(map(same, left, right))
    if left.has(sympy.oo, -sympy.oo) or right.has(sympy.oo, -sympy.oo):
        return False
    left, right = _without_unknown_functions(left, right)
    compared = False
    for point in _points(left, right):
        values = left.xreplace(point), right.xreplace(point)
        if _is_outside_domain((left, right), point) or any(v.has(sympy.nan, sympy.zoo) for v in values):
            continue
        if not _is_zero(values[0] - values[1]):
            return False
        compared = True
    return compared


def factor_between(left: Expr, right: Expr) -> Expr | None:
    """The constant, other than 0, that `right` is multiplied by to give `left`, if there is one."""
    left, right = _without_unknown_functions(left, right)
    factor = (left / right).xreplace(next(_points(left, right)))
    return factor if factor.is_finite and not _is_zero(factor) and same(left, factor * right) else None


def rounds_to(exact: Expr, decimal: Expr, places: int) -> bool:
    if not (getattr(exact, "is_number", False) and exact.is_real):
        return False
    return bool(abs(exact - decimal).evalf(_DIGITS) <= sympy.Rational(1, 2 * 10**places))


def _without_unknown_functions(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    calls = sympy.ordered(left.atoms(AppliedUndef) | right.atoms(AppliedUndef))
    names = {call: sympy.Symbol(f"call {index}") for index, call in enumerate(calls)}
    return left.xreplace(names), right.xreplace(names)


def _points(left: Expr, right: Expr) -> Iterator[dict[Expr, Expr]]:
    symbols = sorted(left.free_symbols | right.free_symbols, key=str)
    generator = random.Random(0)
    has_steps = bool(symbols) and (_has_steps(left) or _has_steps(right))

    def draw(symbol: Expr, low: int, high: int) -> Expr:
        # The ceiling of n/2 is the floor of (n + 1)/2, since n counts something.
        if has_steps and symbol.name in _COUNTS:
            return sympy.Integer(generator.choice(_WHOLE_NUMBERS))
        return sympy.Rational(generator.randrange(low * 1009 + 1, high * 1009), 1009)

    for low, high in _RANGES if symbols else _RANGES[:1]:
        yield {symbol: draw(symbol, low, high) for symbol in symbols}
    if has_steps:
        columns = [generator.sample(_WHOLE_NUMBERS, len(_WHOLE_NUMBERS)) for _ in symbols]
        for row in zip(*columns, strict=True):
            yield dict(zip(symbols, map(sympy.Integer, row), strict=True))


def _has_steps(formula: Expr) -> bool:
    alternates = any(power.base.is_negative and power.exp.free_symbols for power in formula.atoms(sympy.Pow))
    return alternates or bool(formula.has(sympy.floor, sympy.ceiling))


def _is_outside_domain(formulas: tuple[Expr, Expr], point: dict[Expr, Expr]) -> bool:
    """Whether negative variables lead to a root or a logarithm where school identities do not hold."""
    if all(coordinate > 0 for coordinate in point.values()):
        return False
    parts = (part for formula in formulas for part in formula.atoms(sympy.Pow, sympy.log))
    arguments = (part.args[0] for part in parts if not (part.is_Pow and part.exp.is_Integer))
    return any(argument.free_symbols and argument.xreplace(point).is_negative for argument in arguments)


def _is_zero(difference: Expr) -> bool:
    if difference.is_Rational:
        return bool(difference == 0)
    # The root of 10^400 + 1 differs from 10^200 only in its 400th digit.
    bits = max((max(abs(n.p), n.q).bit_length() for n in difference.atoms(sympy.Rational)), default=0)
    digits = min(_DIGITS + bits, _MAX_DIGITS)
    terms = [term.evalf(digits + _GUARD_DIGITS) for term in sympy.Add.make_args(difference)]
    largest = max(abs(term) for term in terms)
    return bool(abs(sum(terms)) <= largest / sympy.Integer(10) ** digits)
