"""What a maths answer can be, once read."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

Expr: TypeAlias = Any
"""A sympy expression or matrix. Sympy ships no types."""

Unit: TypeAlias = frozenset[tuple[str, Fraction]]
"""Units of measure with their powers, under one name for all spellings of each. A direction has power 0."""


class UnreadableError(Exception):
    """The text is not, as a whole, an answer in the notation that we know."""


@dataclass(frozen=True)
class Quantity:
    """A number, a formula or a matrix."""

    expr: Expr
    unit: Unit = frozenset()
    places: int | None = None
    """Digits after the point, if it was written as one decimal number."""
    is_name: bool = False
    """Written like the thing asked for (`x`, `a + b`, `f(2)`), so that `it = 5` can mean 5."""


@dataclass(frozen=True)
class Words:
    """A name, a word or the letter of an option, in lower case."""

    text: str


@dataclass(frozen=True)
class Choice:
    """An option with what it stands for, as in `(C) 12`."""

    letter: Words
    value: "Value"


@dataclass(frozen=True)
class Ordered:
    """A point, a vector, an interval or a ratio, by its `brackets`: `()`, `[)`, `::` and so on."""

    brackets: str
    items: tuple["Value", ...]


@dataclass(frozen=True)
class Unordered:
    """A set, or a list of solutions. `either` says that its items were joined by "or"."""

    items: tuple["Value", ...]
    either: bool = False


@dataclass(frozen=True)
class Combined:
    """The union, intersection or difference of two sets."""

    operator: str
    left: "Value"
    right: "Value"


@dataclass(frozen=True)
class Relation:
    """A chain such as `1 < x <= 2`, with one more side than operators."""

    sides: tuple["Value", ...]
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Congruence:
    """Whole numbers with a modulus, as in `3 (mod 7)` or `n ≡ 1, 3 (mod 6)`. The residues are as written."""

    residues: tuple[int, ...]
    modulus: int
    left: "Value | None"
    """What is said to be congruent to them, if anything."""

    @property
    def reduced(self) -> frozenset[int]:
        return frozenset(residue % self.modulus for residue in self.residues)


@dataclass(frozen=True)
class Verbatim:
    """Notation that is not understood, and so equals only itself."""

    text: str


@dataclass(frozen=True)
class Phrase:
    """Words and formulas in turn, as in `5 at x = 2`. Each must be there, in its place."""

    parts: tuple["Value", ...]
    conclusion: "Value | None" = None
    """The one answer that it arrives at, if it is a sentence such as "So there are 5"."""


Value: TypeAlias = (
    Quantity | Words | Choice | Ordered | Unordered | Combined | Relation | Congruence | Verbatim | Phrase
)

FLIPPED = {"<": ">", ">": "<", "<=": ">=", ">=": "<=", "=": "=", "!=": "!="}
"""Each relation, for when its sides are swapped."""


def is_name(value: Value) -> bool:
    """Whether it can stand for the thing that is asked for."""
    if isinstance(value, Ordered):
        return all(map(is_name, value.items))
    return isinstance(value, Words | Verbatim) or (isinstance(value, Quantity) and value.is_name)


def units_in(value: Value) -> Unit:
    """All the units in a relation, an interval or a list."""
    match value:
        case Quantity():
            return value.unit
        case Relation(parts) | Unordered(parts) | Ordered(_, parts):
            return frozenset().union(*map(units_in, parts))
        case Combined(_, left, right):
            return units_in(left) | units_in(right)
    return frozenset()


def unknowns_in(value: Value) -> set[Expr]:
    if isinstance(value, Unordered):
        return {unknown for item in value.items for unknown in unknowns_in(item)}
    sides = value.sides if isinstance(value, Relation) else ()
    return {side.expr for side in sides if isinstance(side, Quantity) and side.expr.is_Symbol}


def as_real(value: Value | None) -> Expr | None:
    """The real number that it is, if it is one."""
    is_number = isinstance(value, Quantity) and getattr(value.expr, "is_number", False)
    return value.expr if isinstance(value, Quantity) and is_number and value.expr.is_extended_real else None
