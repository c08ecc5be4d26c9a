"""What a maths answer can be, once read."""

from dataclasses import dataclass
from typing import Any, TypeAlias

Expr: TypeAlias = Any
"""A sympy expression or matrix. Sympy ships no types."""


class UnreadableError(Exception):
    """The text is not, as a whole, an answer in the notation that we know."""


@dataclass(frozen=True)
class Quantity:
    """A number, a formula or a matrix."""

    expr: Expr
    unit: str | None = None
    """Set only for a unit that we know, so that two spellings of one unit are equal."""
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
    has_unknown: bool

    @property
    def reduced(self) -> frozenset[int]:
        return frozenset(residue % self.modulus for residue in self.residues)


Value: TypeAlias = Quantity | Words | Choice | Ordered | Unordered | Combined | Relation | Congruence
