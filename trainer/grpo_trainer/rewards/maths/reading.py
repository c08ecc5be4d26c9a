"""Reads the text of an answer into a value. All of the text is read, or none of it."""

import itertools
import re
from collections.abc import Sequence

import sympy

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.formulas import FormulaParser
from grpo_trainer.rewards.maths.tokens import Token, tokenize
from grpo_trainer.rewards.maths.values import (
    Choice,
    Combined,
    Congruence,
    Ordered,
    Quantity,
    Relation,
    Unordered,
    UnreadableError,
    Value,
    Words,
)

MAX_CHARACTERS = 4000
_MAX_FREE_SIGNS = 4

_RELATIONS = ("=", "≈", "<", "<=", ">", ">=", "!=", r"\in")
_SEPARATORS = (",", ";", "and", "or")
_OPENING = ("(", "[", "{", r"\{", r"\langle")
_CLOSING = (")", "]", "}", r"\}", r"\rangle")
_MODULUS = re.compile(r" (?:\( mod (\d+) \)|mod \{ (\d+) \}|mod (\d+))(?= (?:,|;|and|or) |$)")
_PHRASES = {
    "all real numbers": r"\mathbb{R}",
    "no solution": r"\emptyset",
    "no solutions": r"\emptyset",
    "no real solution": r"\emptyset",
    "no real solutions": r"\emptyset",
    "empty set": r"\emptyset",
} | {word: str(number) for number, word in enumerate(vocabulary.NUMBERS)}


def read(text: str) -> Value | None:
    """The value of the text, or None if any part of it is not understood."""
    if len(text) > MAX_CHARACTERS:
        return None
    try:
        return _read_tokens(tokenize(text))
    # Sympy refuses nonsense, such as a number added to a matrix, with errors of many types.
    except Exception:
        return None


def _read_tokens(tokens: list[Token]) -> Value:
    while tokens and tokens[-1].text in (".", ","):
        tokens = tokens[:-1]
    if tokens and tokens[0].text in ("=", "≈"):
        tokens = tokens[1:]
    spelled = " ".join(token.text for token in tokens)
    if option := re.fullmatch(r"(?:(?:[Oo]ption|[Cc]hoice) )?(?:\( )?([A-E]|(?<=\( )[a-e])(?: \))?", spelled):
        return Words(option[1].lower())
    if option := re.match(r"\( ([A-E]) \) |([A-E]) (?:[).]|:(?! [A-Za-z](?:$| [:=]))) ", spelled):
        rest = tokens[len(option[0].split()) :]
        return Choice(Words((option[1] or option[2]).lower()), _read_tokens(rest))
    if _MODULUS.search(spelled):
        return _congruence(spelled)
    parser = _AnswerParser(tokens)
    listed = parser.items()
    if parser.position < len(tokens):
        raise UnreadableError(f"{parser.peek().text} is left over")
    return listed.items[0] if len(listed.items) == 1 else listed


def _congruence(spelled: str) -> Congruence:
    moduli = {int("".join(groups)) for groups in _MODULUS.findall(spelled)}
    listed = _read_tokens(tokenize(_MODULUS.sub("", spelled)))
    residues, unknowns = [], set()
    for item in listed.items if isinstance(listed, Unordered) else (listed,):
        *left, residue = (
            item.sides if isinstance(item, Relation) and set(item.operators) == {"="} else (item,)
        )
        if not (isinstance(residue, Quantity) and residue.expr.is_Integer):
            raise UnreadableError("a residue is not a whole number")
        residues.append(int(residue.expr))
        unknowns.update(left[:1])
    if len(moduli) > 1 or 0 in moduli or len(unknowns) > 1:
        raise UnreadableError("it is not one congruence")
    return Congruence(tuple(residues), moduli.pop(), has_unknown=bool(unknowns))


class _AnswerParser(FormulaParser):
    """The shapes around formulas: lists, relations, sets, tuples and units."""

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
        while separator := self.take(*_SEPARATORS):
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
        while operator := self.take(*_RELATIONS):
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
        if self.peek().text in _OPENING and self._holds(*_SEPARATORS):
            return self._bracketed()
        return self._ratio()

    def _holds(self, *signs: str) -> bool:
        """Whether the brackets that open here have one of these signs directly in them."""
        depth = 0
        for token in self.tokens[self.position :]:
            depth += (token.text in _OPENING) - (token.text in _CLOSING)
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
        if len(parts) > 1 and parts[0] in ("the", "a", "an"):
            del parts[0]
        phrase = " ".join(parts)
        return _read_tokens(tokenize(_PHRASES[phrase])) if phrase in _PHRASES else Words(phrase)

    def _ratio(self) -> Value:
        start, parts = self.position, [self._quantity()]
        while self.take(":"):
            parts.append(self._quantity())
        if len(parts) == 1:
            return parts[0]
        # 4:30 may be a time of day, which 2:15 is not equal to.
        is_time = re.match(r"[012]?\d:[0-5]\d(?!\d)", self._written_since(start))
        if len(parts) == 2 and not is_time:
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
        scale, unit = self._unit()
        return Quantity(
            expr * scale,
            unit or ("degree" if written.endswith("°") else None),
            len(decimal[1] or "") if decimal and scale == 1 else None,
            is_name,
        )

    def _unit(self) -> tuple[int, str | None]:
        """Reads the words after a number, as in `3 million square feet`: their factor and their unit."""
        scale = 1
        units: list[str | None] = []
        is_bracketed = self.peek(1).kind == "word" and self.take("(")
        while self.peek().kind == "word" or self.peek().text == "%":
            word = self.advance().text.lower()
            is_last = self.peek().kind != "word"
            is_unit = (word == "times" and is_last) or (word in ("squared", "cubed") and any(units))
            if word in vocabulary.NUMBERS or (word in vocabulary.QUALIFIERS and not is_unit):
                raise UnreadableError(f"{word} changes the number")
            scale *= vocabulary.SCALES.get(word.removesuffix("s"), 1)
            units.append(vocabulary.unit(word))
            if self.take("^"):
                self._exponent()
            if self.peek().text in ("/", "*", ".", "-") and vocabulary.is_part_of_unit(self.peek(1).text):
                self.position += 1 + (self.peek(1).kind == "letter")
        if is_bracketed:
            self.expect(")")
        return scale, next(filter(None, units), None)
