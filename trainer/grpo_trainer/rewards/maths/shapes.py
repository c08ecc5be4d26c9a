"""Reads what stands around formulas: lists, relations, sets, tuples, ratios and units."""

import itertools
import re
from collections.abc import Sequence

import sympy
from sympy.core.function import AppliedUndef

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.calculus import CalculusParser
from grpo_trainer.rewards.maths.tokens import tokenize
from grpo_trainer.rewards.maths.units import DEGREE, read_unit
from grpo_trainer.rewards.maths.values import (
    Combined,
    Ordered,
    Quantity,
    Relation,
    Unordered,
    UnreadableError,
    Value,
    Words,
)

_MAX_FREE_SIGNS = 4

RELATIONS = (
    *("=", "≈", "<", "<=", ">", ">=", "!=", r"\in", r"\notin", r"\subset", r"\subseteq", r"\to", r"\mapsto"),
    *(r"\ll", r"\gg", r"\lesssim", r"\gtrsim", r"\propto", r"\cong", r"\perp", r"\parallel"),
)
SEPARATORS = (",", ";", "and", "or")
OPENING = ("(", "[", "{", r"\{", r"\langle")
CLOSING = (")", "]", "}", r"\}", r"\rangle")
_CONDITIONS = frozenset({"except", "excluding", "unless", "since", "because", "when", "if", "not"})
_PHRASES = {
    "all real numbers": r"\mathbb{R}",
    "no solution": r"\emptyset",
    "no solutions": r"\emptyset",
    "no real solution": r"\emptyset",
    "no real solutions": r"\emptyset",
    "dne": "does not exist",
    "empty set": r"\emptyset",
} | {word: str(number) for number, word in enumerate(vocabulary.NUMBERS)}


class AnswerParser(CalculusParser):
    """Parses a whole answer. `items` is where it starts."""

    _chosen: Sequence[int] = ()
    _signs_met = 0

    def either_sign(self, sign: str) -> int:
        # Where ∓ appears, all the signs turn together. Otherwise each is free.
        linked = any(token.text == "∓" for token in self.tokens)
        index = 0 if linked else self._signs_met
        self._signs_met = index + 1
        chosen = self._chosen[index] if index < len(self._chosen) else 1
        return chosen if sign == "±" else -chosen

    def items(self) -> Unordered:
        items, separators = self._readings(), set()
        while separator := self.take(*SEPARATORS):
            separators.add(self.take("and", "or") or separator)
            items += self._readings()
        return Unordered(tuple(items), either="or" in separators)

    def _readings(self) -> list[Value]:
        """The next item, once for each way to choose its ± signs."""
        start, outer = self.position, (self._chosen, self._signs_met)
        self._chosen, self._signs_met = (), 0
        readings = [self._relation()]
        if self._signs_met > _MAX_FREE_SIGNS:
            raise UnreadableError("too many ± signs")
        for chosen in list(itertools.product((1, -1), repeat=self._signs_met))[1:]:
            self.position, self._chosen, self._signs_met = start, chosen, 0
            readings.append(self._relation())
        self._chosen, self._signs_met = outer
        return readings

    def _relation(self) -> Value:
        sides, operators = [self._sets()], []
        while operator := self.take(*RELATIONS):
            operators.append(operator)
            sides.append(self._sets())
        return Relation(tuple(sides), tuple(operators)) if operators else sides[0]

    def _sets(self) -> Value:
        result = self._term()
        while operator := self.take(r"\cup", r"\cap", r"\setminus"):
            result = Combined(operator, result, self._term())
        return result

    def _term(self) -> Value:
        if self.take(r"\emptyset"):
            return Unordered(())
        if self.take(r"\{"):
            return self._set()
        if self.peek().kind == "word":
            return self._words()
        if self.peek().text in OPENING and self._holds(*SEPARATORS):
            return self._bracketed()
        return self._ratio()

    def _holds(self, *signs: str) -> bool:
        """Whether the brackets that open here have one of these signs directly in them."""
        depth = 0
        for token in self.tokens[self.position :]:
            if token.text in OPENING:
                depth += 1
            elif token.text in CLOSING:
                depth -= 1
            if depth == 0 or (depth == 1 and token.text in signs):
                return depth == 1
        return False

    def _set(self) -> Value:
        if self.take(r"\}"):
            return Unordered(())
        if self.peek().kind == "letter" and self.peek(1).text in ("|", ":"):
            self.position += 2
        items = self.items()
        self.expect(r"\}")
        return items

    def _bracketed(self) -> Value:
        opening = self.advance().text
        if opening == "{":
            unordered = self.items()
            self.expect("}")
            return unordered
        items = [self._relation()]
        while self.take(",", ";"):
            items.append(self._relation())
        if opening == r"\langle":
            self.expect(r"\rangle")
            return Ordered("()", tuple(items))
        return Ordered(opening + self.expect(")", "]"), tuple(items))

    def _words(self) -> Value:
        parts = []
        while self.peek().kind in ("word", "letter") or self.peek().text in ("'", "-"):
            parts.append(self.advance().text.lower())
        if self.peek().text == "=" and _CONDITIONS.intersection(parts):
            raise UnreadableError("the words are not the name of what follows")
        if len(parts) > 1 and parts[0] in ("the", "a", "an"):
            del parts[0]
        phrase = " ".join(parts)
        return AnswerParser(tokenize(_PHRASES[phrase]))._term() if phrase in _PHRASES else Words(phrase)

    def _ratio(self) -> Value:
        start, parts = self.position, [self._quantity()]
        while self.take(":"):
            parts.append(self._quantity())
        if len(parts) == 1:
            return parts[0]
        # 4:30 may be a time of day, which 2:15 is not equal to.
        is_time = re.match(r"[012]?\d:[0-5]\d(?!\d)", self._written_since(start))
        if (
            len(parts) == 2
            and not is_time
            and parts[0].unit == parts[1].unit
            and parts[0].expr * parts[1].expr != 0
        ):
            return Quantity(parts[0].expr / parts[1].expr)
        return Ordered("::", tuple(parts))

    def _written_since(self, start: int) -> str:
        return "".join(token.text for token in self.tokens[start : self.position])

    def _quantity(self) -> Quantity:
        start, expr = self.position, self.sum()
        if expr.has(sympy.nan, sympy.zoo):
            raise UnreadableError("it has no value")
        written = self._written_since(start)
        decimal = re.fullmatch(r"[-+]?\d*(?:\.(\d+))?°?", written)
        coefficients = re.sub(r"\([^()]*\)|_\{[^{}]*\}|_\d+", "", written)
        is_name = bool(expr.atoms(sympy.Symbol, sympy.Function)) and not re.search(r"\d", coefficients)
        is_name = is_name or isinstance(expr, AppliedUndef) or (expr.is_Symbol and not written[0].isdigit())
        scale, unit = read_unit(self)
        return Quantity(
            expr * scale,
            unit or (DEGREE if written.endswith("°") else frozenset()),
            len(decimal[1] or "") if decimal and scale == 1 else None,
            is_name,
        )
