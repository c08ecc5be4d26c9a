"""Decides whether two formulas are equal, by exact arithmetic or else to a hundred digits."""

import itertools
import operator
import random
from collections.abc import Iterator, Sequence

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
INDEX = "index"
"""The first word in the name of a sum's variable."""
_LINEAR = (r"\sum", r"\int")
_MAX_DENOMINATOR = 10**12
_MAX_POWER = 8
_COUNTS = ("k", "m", "n", "N")


def same(left: Expr, right: Expr) -> bool:
    """Whether the two are equal wherever both are defined. The tolerance is relative, never absolute."""
    if left == right:
        return True
    if left.is_Matrix or right.is_Matrix:
        shapes = [getattr(side, "shape", None) for side in (left, right)]
        return shapes[0] == shapes[1] and all(map(same, left, right))
    left, right = _without_unknown_functions(left, right)
    if left.has(sympy.oo, -sympy.oo) or right.has(sympy.oo, -sympy.oo):
        return bool(left == right)
    digits = _digits_for(left, right)
    is_exact = not any(map(_has_variable_power, (left, right)))
    compared = False
    for exact_point in _points(left, right):
        point = exact_point if is_exact else _as_floats(exact_point, digits + _GUARD_DIGITS)
        if _is_outside_domain((left, right), point):
            continue
        terms = [term.xreplace(point) for side in (left, -right) for term in sympy.Add.make_args(side)]
        if any(term.has(sympy.nan, sympy.zoo) for term in terms):
            continue
        if not (_is_zero(sympy.Add(*terms)) if is_exact else _cancel(terms, digits)):
            return False
        compared = True
    return compared


def factor_between(left: Expr, right: Expr) -> Expr | None:
    """The constant, other than 0, that `right` is multiplied by to give `left`, if there is one."""
    left, right = _without_unknown_functions(left, right)
    point = next(_points(left, right))
    if _has_variable_power(left) or _has_variable_power(right):
        point = _as_floats(point, _digits_for(left, right) + _GUARD_DIGITS)
    factor = (left / right).xreplace(point)
    if factor.has(sympy.Float) and (number := factor.evalf(_DIGITS)).is_Float:
        factor = sympy.Rational(number).limit_denominator(_MAX_DENOMINATOR)
    return factor if factor.is_finite and not _is_zero(factor) and same(left, factor * right) else None


def rounds_to(exact: Expr, decimal: Expr, places: int) -> bool:
    if not (getattr(exact, "is_number", False) and exact.is_real):
        return False
    return bool(abs(exact - decimal).evalf(_DIGITS) <= sympy.Rational(1, 2 * 10**places))


def _without_unknown_functions(left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """Puts a variable in place of each call, and the same one for calls with equal arguments."""
    names: dict[Expr, Expr] = {}
    for call in sympy.ordered(left.atoms(AppliedUndef) | right.atoms(AppliedUndef)):
        known = (factor * name for other, name in names.items() if (factor := _ratio_of_calls(call, other)))
        names[call] = next(known, sympy.Symbol(f"call {len(names)}"))
    return left.xreplace(names), right.xreplace(names)


def _ratio_of_calls(one: Expr, other: Expr) -> Expr | None:
    """It is 1 for the same call. Two sums or integrals may also differ by a constant factor."""
    if one.func != other.func or len(one.args) != len(other.args):
        return None
    if not all(map(same, one.args[1:], other.args[1:])):
        return None
    if same(one.args[0], other.args[0]):
        return sympy.S.One
    return factor_between(one.args[0], other.args[0]) if one.func.__name__ in _LINEAR else None


def _points(left: Expr, right: Expr) -> Iterator[dict[Expr, Expr]]:
    symbols = sorted(left.free_symbols | right.free_symbols, key=str)
    generator = random.Random(0)
    has_steps = bool(symbols) and (_has_steps(left) or _has_steps(right))

    def draw(symbol: Expr, low: int, high: int) -> Expr:
        # The ceiling of n/2 is the floor of (n + 1)/2, since n counts something.
        if symbol.name.startswith(INDEX) or (has_steps and symbol.name in _COUNTS):
            return sympy.Integer(generator.choice(_WHOLE_NUMBERS))
        return sympy.Rational(generator.randrange(low * 1009 + 1, high * 1009), 1009)

    for low, high in _RANGES if symbols else _RANGES[:1]:
        yield {symbol: draw(symbol, low, high) for symbol in symbols}
    if left.has(sympy.Abs) or right.has(sympy.Abs):
        start = {symbol: draw(symbol, 1, 4) for symbol in symbols}
        for symbol in (symbol for symbol in symbols if not start[symbol].is_Integer):
            yield from (start | {symbol: value} for value in _beside_kinks((left, right), symbol, start))
    if has_steps:
        columns = [generator.sample(_WHOLE_NUMBERS, len(_WHOLE_NUMBERS)) for _ in symbols]
        for row in zip(*columns, strict=True):
            yield dict(zip(symbols, map(sympy.Integer, row), strict=True))


def _beside_kinks(formulas: tuple[Expr, Expr], symbol: Expr, point: dict[Expr, Expr]) -> list[Expr]:
    """A value in each stretch between the kinks of absolute values: |x + 25| is x + 25 in all the ranges."""
    others = {other: value for other, value in point.items() if other != symbol}
    kinks: set[Expr] = set()
    for inside in {
        bars.args[0].xreplace(others) for formula in formulas for bars in formula.atoms(sympy.Abs)
    }:
        for unfolded in {inside.replace(sympy.Abs, sympy.Id), inside.replace(sympy.Abs, operator.neg)}:
            kinks.update(*(_roots(part, symbol) for part in unfolded.as_numer_denom()))
    ends = [min(kinks) - 1, *sorted(kinks), max(kinks) + 1] if kinks else []
    return [low + (high - low) * sympy.Rational(457, 1009) for low, high in itertools.pairwise(ends)]


def _roots(formula: Expr, symbol: Expr) -> list[Expr]:
    """Near the real roots of a small polynomial. For anything else there are none."""
    is_small = all(abs(power.exp) <= _MAX_POWER for power in formula.atoms(sympy.Pow) if power.exp.is_Integer)
    if not (is_small and formula.has(symbol) and formula.is_polynomial(symbol)):
        return []
    coefficients = [each.evalf() for each in sympy.Poly(formula, symbol).all_coeffs()]
    if not all(each.is_Number and each.is_finite for each in coefficients):
        return []
    rounded = sympy.Poly(list(map(sympy.Rational, coefficients)), symbol)
    return [low for (low, _), _ in rounded.intervals(eps=sympy.Rational(1, 10**6))]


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


def _has_variable_power(formula: Expr) -> bool:
    """Whether exact arithmetic would have to take the thousandth root of a large number."""
    return any(power.exp.free_symbols for power in formula.atoms(sympy.Pow))


def _as_floats(point: dict[Expr, Expr], digits: int) -> dict[Expr, Expr]:
    return {symbol: value if value.is_Integer else value.evalf(digits) for symbol, value in point.items()}


def _digits_for(*formulas: Expr) -> int:
    # The root of 10^400 + 1 differs from 10^200 only in its 400th digit.
    numbers = (number for formula in formulas for number in formula.atoms(sympy.Rational))
    bits = max((max(abs(number.p), number.q).bit_length() for number in numbers), default=0)
    return int(min(_DIGITS + bits, _MAX_DIGITS))


def _is_zero(difference: Expr) -> bool:
    if difference.is_Rational:
        return bool(difference == 0)
    return _cancel(sympy.Add.make_args(difference), _digits_for(difference))


def _cancel(terms: Sequence[Expr], digits: int) -> bool:
    """Whether the terms add up to nothing, in this many digits of the largest."""
    values = [term.evalf(digits + _GUARD_DIGITS) for term in terms]
    largest = max(abs(value) for value in values)
    return bool(abs(sum(values)) <= largest / sympy.Integer(10) ** digits)
