"""Decides whether an answer says the same as the gold one."""

import re
from collections.abc import Iterable, Sequence

import sympy
from sympy.core.function import AppliedUndef

from grpo_trainer.rewards.maths import numeric
from grpo_trainer.rewards.maths.formulas import DOTS
from grpo_trainer.rewards.maths.intervals import equal_real_sets
from grpo_trainer.rewards.maths.units import PERCENT, units_agree
from grpo_trainer.rewards.maths.values import (
    FLIPPED,
    Choice,
    Congruence,
    Expr,
    Ordered,
    Phrase,
    Quantity,
    Relation,
    Unordered,
    Value,
    Verbatim,
    Words,
    as_real,
    is_name,
    units_in,
    unknowns_in,
)

# A decimal stands for a number with no exact decimal form only if it shows this many digits of it.
_SIGNIFICANT_DIGITS = 6
_PLACES = 4

# Unknowns that have their place in a point, in whatever order they are given.
_COORDINATES = (set("xyz"), set("abcd"))
_UNIT_VECTORS = (sympy.I, *sympy.symbols("j k"))


def equal(gold: Value, answer: Value) -> bool:
    if gold == answer:
        return True
    gold, answer = _single(gold), _single(answer)
    if isinstance(gold, Relation) and (several := _one_for_each_unknown(gold)):
        gold = several
    if isinstance(gold, Unordered) and isinstance(answer, Relation):
        answer = _one_for_each_unknown(answer) or answer
    match gold, answer:
        case Choice(), Choice():
            # An option in words may be put in other words.
            is_reworded = isinstance(gold.value, Words) and isinstance(answer.value, Words)
            return gold.letter == answer.letter and (is_reworded or equal(gold.value, answer.value))
        case Choice(letter, value), _:
            return equal(letter if _is_letter(answer) else value, answer)
        case _, Choice(letter, value):
            return equal(gold, letter if _is_letter(gold) else value)
        case Phrase(), Phrase() if _wording(gold) == _wording(answer):
            return _in_order(gold.parts, answer.parts)
        case Phrase(_, conclusion), _:
            return conclusion is not None and equal(conclusion, answer)
        case _, Phrase(_, conclusion):
            return conclusion is not None and equal(gold, conclusion)
        case Congruence(), Congruence():
            # A lone letter is only a name, but `2x ≡ 3` is not `3x ≡ 3`.
            lefts = [None if side is None or _is_symbol(side) else side for side in (gold.left, answer.left)]
            is_same_left = lefts[0] == lefts[1] or (answer.left is None and as_real(gold.left) is not None)
            return is_same_left and (gold.modulus, gold.reduced) == (answer.modulus, answer.reduced)
        case Congruence(), _:
            # `n ≡ 3 (mod 7)` stands for many numbers, and 3 is only one of them.
            has_unknown = gold.left is not None and as_real(gold.left) is None
            return not has_unknown and equal(_listed(gold.reduced), answer)
        case _, Congruence():
            # Not reduced: `100 mod 7` is the question still.
            return equal(gold, _listed(answer.residues))
        case Quantity(), Quantity():
            return _equal_quantities(gold, answer)
        case Quantity(expr), Words() if expr == sympy.I or str(expr) in ("f", "g", "h", "j"):
            return False  # Keys write these options in capitals, and g is not G.
        case (Words(text), Quantity(expr)) | (Quantity(expr), Words(text)):
            return text == str(expr).lower()
        case Words(), Words():
            return gold == answer
        case Ordered(), Ordered():
            return _equal_brackets(gold, answer) and _in_order(gold.items, answer.items)
        case (Ordered("()" | "[]", items), Quantity(expr)) | (Quantity(expr), Ordered("()" | "[]", items)):
            return _in_order(items, [*map(Quantity, _components(expr, len(items)))])
        case Relation(), Relation() if _equal_relations(gold, answer):
            return True
        case Relation(), _ if not isinstance(answer, Relation):
            if not _other_unknowns(gold) and any(equal(stated, answer) for stated in _stated_values(gold)):
                return True
        case _, Relation() if not isinstance(gold, Relation):
            if any(equal(gold, stated) for stated in _stated_values(answer)):
                return True
        case (Unordered() as names, Ordered() as point) | (Ordered() as point, Unordered() as names):
            if _names_several(names):
                return (
                    point.brackets == "()" and not names.either and _in_order(_as_point(names), point.items)
                )
        case Unordered(), Unordered():
            # Against `x = 1, y = 2`, only the order of `1, 2` tells which is which.
            by_position = _names_several(gold) and not _names_several(answer)
            is_sequence = any(isinstance(item, Quantity) and item.expr == DOTS for item in gold.items)
            compare = _in_order if by_position or is_sequence else _in_any_order
            if compare(gold.items, answer.items):
                return True
    return equal_real_sets(gold, answer)


def _single(value: Value) -> Value:
    """`{5}` and `0.5 or 1/2` each give one answer."""
    if isinstance(value, Unordered) and value.items:
        first, *others = value.items
        if not others or (value.either and all(equal(first, other) for other in others)):
            return _single(first)
    return value


def _wording(phrase: Phrase) -> list[str]:
    return [part.text for part in phrase.parts if isinstance(part, Verbatim) and part.text.isalpha()]


def _is_letter(value: Value) -> bool:
    """Whether it can be the letter of an option."""
    if isinstance(value, Quantity):
        return bool(value.expr.is_Symbol) and re.fullmatch("[a-jA-Z]", value.expr.name) is not None
    return isinstance(value, Words) and len(value.text) == 1


def _is_symbol(value: Value) -> bool:
    return isinstance(value, Quantity) and bool(value.expr.is_Symbol) and value.is_name


def _other_unknowns(relation: Relation) -> list[Value]:
    """The `y` of `x = y = 2`, which is a part of the answer and no step on the way to it."""
    first, *middle, _ = relation.sides
    return [side for side in middle if any(kind(first) and kind(side) for kind in (_is_symbol, _is_call))]


def _is_call(value: Value) -> bool:
    """Whether it is like `f(x)`. A sum or an integral is not."""
    is_call = isinstance(value, Quantity) and isinstance(value.expr, AppliedUndef)
    return isinstance(value, Quantity) and is_call and not value.expr.func.__name__.startswith("\\")


def _one_for_each_unknown(relation: Relation) -> Unordered | None:
    """Turns `x = y = 2` into `x = 2, y = 2`."""
    *unknowns, value = relation.sides
    if len(unknowns) < 2 or set(relation.operators) != {"="} or as_real(value) is None:
        return None
    each = tuple(Relation((unknown, value), ("=",)) for unknown in unknowns)
    return Unordered(each) if all(map(_is_symbol, unknowns)) else None


def _listed(numbers: Iterable[int]) -> Unordered:
    return Unordered(tuple(Quantity(sympy.Integer(number)) for number in numbers))


def _as_point(names: Unordered) -> Sequence[Value]:
    named = {str(unknown): item for item in names.items for unknown in unknowns_in(item)}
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


def _components(vector: Expr, count: int) -> list[Expr]:
    """The entries of a row or a column, or the factors in `3i - 4j`. Anything else has none."""
    if vector.is_Matrix:
        return list(vector) if 1 in vector.shape else []
    axes = _UNIT_VECTORS[:count]
    if not vector.has(*axes[1:]):
        return []
    factors = [vector.expand().coeff(axis) for axis in axes]
    return factors if numeric.same(vector, sympy.Add(*map(sympy.Mul, factors, axes))) else []


def _equal_brackets(gold: Ordered, answer: Ordered) -> bool:
    """With two items, brackets tell which ends of an interval are closed. With more, they are style."""
    kinds = {gold.brackets, answer.brackets}
    return len(kinds) == 1 or (len(gold.items) > 2 and kinds == {"()", "[]"})


def _equal_quantities(gold: Quantity, answer: Quantity) -> bool:
    if not units_agree(gold.unit, answer.unit):
        return False
    if numeric.same(gold.expr, answer.expr) or _approximates(gold, answer) or _approximates(answer, gold):
        return True
    for percentage, plain in ((gold, answer), (answer, gold)):
        if percentage.unit == PERCENT and not plain.unit:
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


def _names_several(listed: Unordered) -> bool:
    """Whether the list gives values to different unknowns, as `x = 1, y = 2` does."""
    names = {item.sides[0] for item in listed.items if isinstance(item, Relation) and _stated_values(item)}
    return len(names) == len(listed.items) > 1


def _stated_values(relation: Relation) -> Sequence[Value]:
    """The value that `x = 1/2 = 0.5` or `3 + 4 = 7` arrives at, in each spelling. An equation has none."""
    if not set(relation.operators) <= {"=", "≈", r"\in"}:
        return ()
    first, last = relation.sides[0], relation.sides[-1]
    agreeing = [side for side in relation.sides if _agrees(side, last, is_rounded="≈" in relation.operators)]
    if not is_name(first):
        return agreeing if len(agreeing) == len(relation.sides) else ()
    if isinstance(first, Quantity) and isinstance(last, Quantity):
        is_defined = isinstance(first.expr, AppliedUndef) or first.expr.is_Symbol
        if not is_defined and (last.expr == 0 or last.expr.free_symbols):
            return ()
    return [side for side in agreeing if side is not first]


def _agrees(side: Value, last: Value, *, is_rounded: bool) -> bool:
    if isinstance(side, Quantity) and isinstance(last, Quantity) and last.places is not None:
        can_be_rounded = (last.places > 0 or is_rounded) and units_agree(side.unit, last.unit)
        if can_be_rounded and numeric.rounds_to(side.expr, last.expr, last.places):
            return True
    return equal(side, last)


def _is_same_subject(gold: Value, answer: Value) -> bool:
    """Whether two left sides name one thing, as `y(x)` and `y` do, or `dy/dx` and `y'`."""
    if equal(gold, answer):
        return True
    for long, short in ((gold, answer), (answer, gold)):
        if isinstance(short, Quantity) and short.expr.is_Symbol and _may_be_called(long, short.expr.name):
            return True
    return False


def _may_be_called(value: Value, name: str) -> bool:
    if not isinstance(value, Quantity):
        return isinstance(value, Verbatim)
    if isinstance(value.expr, AppliedUndef):
        called, arguments = value.expr.func.__name__, value.expr.args
        if called.startswith("\\"):
            return name.isalpha()
        is_alike = _with_primes(name) in (called, re.sub("^f(?='*$)", "y", called))
        return is_alike and all(argument.is_Symbol for argument in arguments)
    written = str(value.expr)
    # Both of dy/dx and dy/dt may be written y', but they are not each other.
    return _with_primes(written) == _with_primes(name) and not ("/" in written and "/" in name)


def _with_primes(name: str) -> str:
    """The name of a derivative, with primes in place of dots or of `d/dx`."""
    if dotted := re.fullmatch(r"\\(d+)ot (\w+)", name):
        return dotted[2] + "'" * len(dotted[1])
    if fraction := re.fullmatch(r"d(?:\^(\d))?(\w+)/d\w+(?(1)\^\1)", name):
        return fraction[2] + "'" * int(fraction[1] or 1)
    return name


def _equal_chains(gold: Relation, answer: Relation) -> bool:
    """Whether both give one thing the same value. The answer may leave out steps, but not change them."""
    if set(gold.operators) == set(answer.operators) == {"="} and _in_any_order(gold.sides, answer.sides):
        return True
    if not _is_same_subject(gold.sides[0], answer.sides[0]):
        return False
    values = _stated_values(answer)
    if not any(equal(stated, value) for stated in _stated_values(gold) for value in values):
        return False
    if len(gold.sides) == 2:
        return True
    *steps, last = answer.sides[1:]
    return (
        all(unknown in answer.sides for unknown in _other_unknowns(gold))
        and all(any(equal(link, step) for link in gold.sides[1:-1]) for step in steps)
        and any(_agrees(link, last, is_rounded=False) for link in gold.sides)
    )


def _equal_relations(gold: Relation, answer: Relation) -> bool:
    if gold.operators == answer.operators and _in_order(gold.sides, answer.sides):
        return True
    if _equal_chains(gold, answer):
        return True
    flipped = tuple(FLIPPED.get(operator) for operator in reversed(answer.operators))
    if gold.operators == flipped and _in_order(gold.sides, answer.sides[::-1]):
        return True
    match gold, answer:
        case (
            Relation((Quantity(a), Quantity(b)), (operator,)),
            Relation((Quantity(c), Quantity(d)), (other,)),
        ) if not any(side.is_Matrix for side in (a, b, c, d)):
            # `2x = 10` is the question still, not the answer `x = 5`.
            is_solved = a.is_Symbol and not b.free_symbols
            if is_solved or operator not in FLIPPED or not (a - b).free_symbols:
                return False
            if not units_agree(units_in(gold), units_in(answer)):
                return False
            factor = numeric.factor_between(a - b, c - d)
            return factor is not None and operator == (FLIPPED.get(other) if factor.is_negative else other)
    return False
