"""Reads arithmetic and algebra into exact sympy expressions. No text ever reaches `eval`."""

import math
import re
from abc import ABC, abstractmethod
from fractions import Fraction

import sympy

from grpo_trainer.rewards.maths.tokens import FUNCTIONS, LIST_FUNCTIONS, Cursor
from grpo_trainer.rewards.maths.values import Expr, UnreadableError

# A number past these sizes stays as it was written, and equals only the same spelling.
_MAX_BITS = 200_000
_MAX_FACTORIAL = 10_000

_SYMPY_NAMES = {"abs": "Abs", "ceil": "ceiling", "ln": "log", "lg": "log"}
_CIRCULAR = ("sin", "cos", "tan", "cot", "sec", "csc")
_CONSTANTS = {r"\pi": sympy.pi, r"\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_ENCLOSING = {
    "|": ("|", sympy.Abs),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_ACCENTS = (r"\overline", r"\vec", r"\hat", r"\overrightarrow", r"\angle", r"\mathbb")
_FACTOR_SIGNS = {"(", "[", "{", r"\frac", r"\binom", r"\sqrt", r"\pi", r"\lfloor", r"\lceil", r"\begin"}


class FormulaParser(Cursor, ABC):
    """Recursive descent, from sums down to atoms."""

    _in_angle = False
    _in_bars = False

    @abstractmethod
    def either_sign(self, sign: str) -> int:
        """What this ± or ∓ stands for in the present reading."""

    def sum(self) -> Expr:
        total = self._product()
        while self.peek().text in ("+", "-", "±", "∓"):
            total += self._product()
        return total

    def _signs(self) -> int:
        result = 1
        while sign := self.take("+", "-", "±", "∓"):
            result *= {"+": 1, "-": -1}.get(sign) or self.either_sign(sign)
        return result

    def _product(self) -> Expr:
        result = self._signs() * self._power()
        while True:
            if self.take("*"):
                result *= self._signs() * self._power()
            elif self.take("/"):
                result /= self._signs() * self._power()
            elif self._at_factor() or self._at_function():
                result *= self._power()
            else:
                return result

    def _at_function(self) -> bool:
        return self.peek().text.startswith("\\") and self.peek().text[1:] in FUNCTIONS | LIST_FUNCTIONS

    def _at_factor(self) -> bool:
        token = self.peek()
        if token.kind == "number":
            # `n 2^n` and `(n+1) 2` are products; `3 4` and `x2` are not maths.
            before = self.peek(-1)
            return before.kind != "number" and (before.text == ")" or self.peek(1).text == "^")
        if token.text == "(" and self.peek(1).kind == "word":
            return False
        if token.text == "|":
            return not self._in_bars
        return token.kind == "letter" or token.text in _FACTOR_SIGNS or token.text in _ACCENTS

    def _power(self) -> Expr:
        base = self._atom()
        while sign := self.take("!", "°"):
            if sign == "!":
                base = _factorial(base, double=bool(self.take("!")))
            elif self._in_angle:
                base *= sympy.pi / 180
        return _raise(base, self._exponent()) if self.take("^") else base

    def _exponent(self) -> Expr:
        exponent = self._signs() * self._argument()
        return _raise(exponent, self._exponent()) if self.take("^") else exponent

    def _argument(self) -> Expr:
        """One token or one group, with nothing that follows it."""
        return _number(self.advance().text) if self.peek().kind == "number" else self._atom()

    def _atom(self) -> Expr:
        if self._at_function():
            return self._function(self.advance().text[1:])
        token = self.advance()
        if token.kind == "number":
            return self._numeral(token.text)
        if token.kind == "letter":
            return self._variable(token.text)
        if token.kind == "word":
            raise UnreadableError(f"{token.text} is a word")
        return self._construct(token.text)

    def _construct(self, sign: str) -> Expr:
        if sign in ("(", "[", "{"):
            inner = self.sum()
            if sign == "{" and self.take(r"\choose"):
                inner = _binomial(inner, self.sum())
            elif sign == "{" and self.take(r"\over"):
                inner /= self.sum()
            self.expect({"(": ")", "[": "]", "{": "}"}[sign])
            return inner
        if sign in _ENCLOSING:
            closing, function = _ENCLOSING[sign]
            outer, self._in_bars = self._in_bars, sign == "|"
            inner = self.sum()
            self._in_bars = outer
            self.expect(closing)
            return function(inner)
        if sign in _CONSTANTS:
            return _CONSTANTS[sign]
        if sign in _ACCENTS:
            return sympy.Symbol(f"{sign} {self._spelling()}")
        if sign == r"\frac":
            return self._argument() / self._argument()
        if sign == r"\binom":
            return _binomial(self._argument(), self._argument())
        if sign == r"\sqrt":
            index = self._atom() if self.peek().text == "[" else sympy.Integer(2)
            return _raise(self._argument(), 1 / index)
        if sign == r"\begin":
            return self._matrix()
        raise UnreadableError(f"{sign} is not understood")

    def _numeral(self, text: str) -> Expr:
        if self.take("_"):
            # The base is part of what is asked for: 52 in base 8 is neither 52 nor 42.
            return sympy.Symbol(f"{text.lstrip('0')}_{self._spelling()}")
        ahead = " ".join(self.peek(offset).text for offset in range(7))
        mixed = re.fullmatch(r"\\frac \{ (\d+) \} \{ (\d+) \}", ahead)
        if text.isdigit() and mixed and int(mixed[1]) < int(mixed[2]):
            return _number(text) + self._atom()
        return _number(text)

    def _variable(self, name: str) -> Expr:
        if self.take("_"):
            name += "_" + self._spelling()
        while self.take("'"):
            name += "'"
        # `a(b)` is a product, but for the usual names of functions and on the left of a definition.
        applied = self.peek().text == "(" and self.peek(2).text == ")"
        if applied and (name[0] in "fgh" or self.peek(3).text == "="):
            return sympy.Function(name)(self._atom())
        return _CONSTANTS.get(name, sympy.Symbol(name))

    def _spelling(self) -> str:
        """A subscript or the like, which names something and is not worked out."""
        if not self.take("{"):
            return self.advance().text
        parts = []
        while not self.take("}"):
            parts.append(f"{{{self._spelling()}}}" if self.peek().text == "{" else self.advance().text)
        return "".join(parts)

    def _function(self, name: str) -> Expr:
        if name in LIST_FUNCTIONS:
            return _of_list(name, self._arguments())
        base = self._argument() if name == "log" and self.take("_") else sympy.Integer(10)
        exponent = self._exponent() if self.take("^") else sympy.S.One
        outer, self._in_angle = self._in_angle, name in _CIRCULAR
        if self.peek().text in ("(", "{"):
            argument = self._atom()
        else:
            argument = self._signs() * self._power()
            while self._at_factor() and self.peek().text != "(":
                argument *= self._power()
        self._in_angle = outer
        if name in _CIRCULAR and exponent == -1:
            name, exponent = "arc" + name, sympy.S.One
        result = getattr(sympy, _SYMPY_NAMES.get(name, name.replace("arc", "a")))(argument)
        return _raise(result / sympy.log(base) if name in ("log", "lg") else result, exponent)

    def _arguments(self) -> list[Expr]:
        closing = {"(": ")", r"\{": r"\}"}[self.expect("(", r"\{")]
        arguments = [self.sum()]
        while self.take(","):
            arguments.append(self.sum())
        self.expect(closing)
        return arguments

    def _matrix(self) -> Expr:
        rows = []
        while not self.take(r"\end"):
            rows.append([self.sum()])
            while self.take("&"):
                rows[-1].append(self.sum())
            if self.peek().text != r"\end":
                self.expect("\\\\")
        return sympy.ImmutableMatrix(rows)


def _number(text: str) -> Expr:
    if repeating := re.fullmatch(r"(\d*)\.(\d*)\\[a-z]+\{?(\d+)\}?", text):
        whole, fixed, period = repeating.groups()
        tail = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
        return sympy.Rational(Fraction(f"0{whole}.{fixed}0") + tail)
    digits, _, exponent = text.lower().partition("e")
    return sympy.Rational(Fraction(digits)) * _raise(sympy.Integer(10), sympy.Integer(int(exponent or 0)))


def _raise(base: Expr, exponent: Expr) -> Expr:
    if exponent.is_Rational and abs(exponent) > 1 and base not in (0, 1, -1):
        sizes = [max(abs(part.p), part.q).bit_length() for part in base.atoms(sympy.Rational)]
        if abs(exponent) * max(sizes, default=1) > _MAX_BITS:
            return sympy.Function("power")(base, exponent)
    if exponent.is_Rational and exponent.q % 2 and getattr(base, "is_negative", False):
        # The cube root of -8 is -2, where sympy would choose a complex root.
        return (-1) ** (exponent.p % 2) * (-base) ** exponent
    return base**exponent


def _of_list(name: str, arguments: list[Expr]) -> Expr:
    """Worked out for numbers. With variables, it equals only the same function of the same arguments."""
    if name in ("gcd", "lcm") and all(argument.is_Integer for argument in arguments):
        return sympy.Integer(getattr(math, name)(*map(int, arguments)))
    if name in ("max", "min") and all(argument.is_number for argument in arguments):
        return getattr(sympy, name.title())(*arguments)
    return sympy.Function(name)(*sympy.ordered(arguments))


def _factorial(number: Expr, *, double: bool) -> Expr:
    if number.is_Rational and abs(number) > _MAX_FACTORIAL:
        return sympy.Function("!!" if double else "!")(number)
    return sympy.factorial2(number) if double else sympy.factorial(number)


def _binomial(top: Expr, bottom: Expr) -> Expr:
    if bottom.is_Rational and abs(bottom) > _MAX_FACTORIAL:
        return sympy.Function("choose")(top, bottom)
    return sympy.binomial(top, bottom)
