"""Reads arithmetic and algebra into exact sympy expressions. No text ever reaches `eval`."""

import functools
import math
import operator
import re
from abc import ABC, abstractmethod
from fractions import Fraction

import sympy

from grpo_trainer.rewards.maths.tokens import FUNCTIONS, LIST_FUNCTIONS, Cursor, Token
from grpo_trainer.rewards.maths.values import Expr, UnreadableError

# A number past these sizes stays as it was written, and equals only the same spelling.
_MAX_BITS = 200_000
_MAX_FACTORIAL = 10_000

_SYMPY_NAMES = {"abs": "Abs", "ceil": "ceiling", "ln": "log", "lg": "log"}
_HYPERBOLIC = ("sinh", "cosh", "tanh", "coth", "sech", "csch")
_CIRCULAR = ("sin", "cos", "tan", "cot", "sec", "csc")
_CONSTANTS = {r"\pi": sympy.pi, r"\infty": sympy.oo, "e": sympy.E, "i": sympy.I}
_ENCLOSING = {
    "|": ("|", sympy.Abs),
    r"\|": (r"\|", sympy.Function("norm")),
    r"\langle": (r"\rangle", sympy.Function("mean")),
    r"\lfloor": (r"\rfloor", sympy.floor),
    r"\lceil": (r"\rceil", sympy.ceiling),
}
_ACCENTS = (
    *(r"\overline", r"\vec", r"\hat", r"\tilde", r"\check", r"\dot", r"\ddot", r"\dddot"),
    *(r"\overrightarrow", r"\angle", r"\triangle", r"\mathbb", r"\mathcal", r"\mathscr", r"\mathfrak"),
)
_SPECIAL_FUNCTION = re.compile(r"Gamma|delta|zeta|[JY]_\d")
DOTS = sympy.Symbol("...")
_FACTOR_SIGNS = {"(", "[", "{", r"\frac", r"\binom", r"\sqrt", r"\pi", r"\begin", *_ENCLOSING}


class FormulaParser(Cursor, ABC):
    """Recursive descent, from sums down to atoms."""

    _in_angle = False
    _in_bars = False

    @abstractmethod
    def either_sign(self, sign: str) -> int:
        """What this ± or ∓ stands for in the present reading."""

    def sum(self) -> Expr:
        terms = [self._product()]
        while self.peek().text in ("+", "-", "±", "∓"):
            terms.append(self._product())
        # The terms around dots show a pattern, which adding them up would lose.
        terms = [DOTS if term == -DOTS else term for term in terms]
        if DOTS in terms and len(terms) > 1:
            return sympy.Function("terms")(*terms)
        return functools.reduce(operator.add, terms)

    def _signs(self) -> int:
        result = 1
        while sign := self.take("+", "-", "±", "∓"):
            result *= {"+": 1, "-": -1}.get(sign) or self.either_sign(sign)
        return result

    def _product(self) -> Expr:
        factors = [self._signs() * self._power()]
        while True:
            if self.take("*"):
                factors.append(self._signs() * self._power())
            elif self.take("/"):
                factors.append(self._signs() * self._power() ** -1)
            elif self._at_factor() or self._at_function() or self.peek().text == r"\ldots":
                factors.append(self._power())
            elif DOTS in factors and len(factors) > 1:
                return sympy.Function("factors")(*factors)
            else:
                return functools.reduce(operator.mul, factors)

    def _at_function(self) -> bool:
        return self.peek().text.startswith("\\") and self.peek().text[1:] in FUNCTIONS | LIST_FUNCTIONS

    def _at_factor(self) -> bool:
        token = self.peek()
        if token.kind == "number":
            # `n 2^n` and `(n+1) 2` are products; `3 4` and `x2` are not maths.
            before = self.peek(-1)
            return before.kind != "number" and (before.text in (")", r"\ldots") or self.peek(1).text == "^")
        if token.text == "(" and self.peek(1).kind == "word":
            return False
        if token.text in ("|", r"\|"):
            return not self._in_bars
        return token.kind == "letter" or token.text in _FACTOR_SIGNS or token.text in _ACCENTS

    def _power(self) -> Expr:
        base = self._atom()
        while sign := self.take("!", "°"):
            if sign == "!":
                base = _factorial(base, double=bool(self.take("!")))
            elif self._in_angle:
                base *= sympy.pi / 180
        if not self.take("^"):
            return base
        exponent = self._exponent()
        if base.is_Symbol and self.take("_"):
            base = sympy.Symbol(f"{base.name}_{self._spelling()}")
        return _raise(base, exponent)

    def _exponent(self) -> Expr:
        exponent = self._signs() * self._argument()
        return _raise(exponent, self._exponent()) if self.take("^") else exponent

    def _argument(self) -> Expr:
        """One token or one group, with nothing that follows it."""
        if self.peek().kind == "number":
            return _number(self.advance().text)
        # In `e^x(x+1)` the bracket is a factor, and no argument of x.
        if self.peek().kind == "letter" and self.peek(-1).text == "^" and self.peek(1).text == "(":
            return _symbol(self.advance().text)
        return self._atom()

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
            outer, self._in_bars = self._in_bars, sign == closing
            inner = self.sum()
            self._in_bars = outer
            self.expect(closing)
            return function(inner)
        if sign in _CONSTANTS:
            return _CONSTANTS[sign]
        if sign in _ACCENTS:
            accented = self._spelling().replace("imath", "i").replace("jmath", "j")
            is_axis = sign in (r"\hat", r"\vec") and accented in ("i", "j", "k")
            return self._variable(accented if is_axis else f"{sign} {accented}")
        if sign == r"\ldots":
            return DOTS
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
        if name == "Delta" and self.peek().kind == "letter":
            name += " " + self.advance().text
        primes = self._primes()
        if self.take("_"):
            name += "_" + self._spelling()
        name += primes + self._primes()
        # The constants of a general solution are written in either case.
        name = re.sub(r"^C(?=_\d$)", "c", name)
        # The inverse f^{-1}(x) and the derivative y^{(4)} are no powers.
        ahead = "".join(self.peek(offset).text for offset in range(6))
        if re.match(r"\^\{\(\w\)\}", ahead) or (name in "fghFG" and ahead == "^{-1}("):
            self.advance()
            name += "^" + self._spelling()
        return sympy.Function(name)(*self._arguments()) if self._is_applied(name) else _symbol(name)

    def _primes(self) -> str:
        primes = ""
        while self.take("'"):
            primes += "'"
        return primes

    def _is_applied(self, name: str) -> bool:
        """Whether brackets follow that hold the arguments of this letter. Mostly, `a(b)` is a product."""
        if self.peek().text != "(":
            return False
        inside: list[Token] = []
        depth = 1
        while (token := self.peek(len(inside) + 1)).text:
            if token.text == "(":
                depth += 1
            elif token.text == ")":
                depth -= 1
            if depth == 0:
                break
            inside.append(token)
        texts = [token.text for token in inside]
        is_constant = not any(token.kind == "letter" for token in inside)
        if _SPECIAL_FUNCTION.fullmatch(name):
            return True
        if "," in texts or "^" in name or (name[0] == "f" and name[:1] not in texts):
            return True
        if self.peek(len(inside) + 2).text == "=" and (len(inside) == 1 or is_constant):
            return True
        return len(inside) == 1 and (name[0] in "gh" or name.endswith("'") or texts == ["0"])

    def _spelling(self) -> str:
        """A subscript or the like, which names something and is not worked out."""
        if not self.take("{"):
            return self.advance().text.removeprefix("\\")
        parts = []
        while not self.take("}"):
            gap = " " if self.peek().kind == self.peek(-1).kind == "number" else ""
            is_group, part = self.peek().text == "{", self._spelling()
            parts.append(f"{{{part}}}" if is_group and len(part) > 1 else gap + part)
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
            while self._at_factor() and self.peek().text != "(" and not self._at_call():
                argument *= self._power()
        self._in_angle = outer
        if name in _CIRCULAR + _HYPERBOLIC and exponent == -1:
            name, exponent = "arc" + name, sympy.S.One
        result = getattr(sympy, _SYMPY_NAMES.get(name, name.replace("arc", "a")))(argument)
        return _raise(result / sympy.log(base) if name in ("log", "lg") else result, exponent)

    def _at_call(self) -> bool:
        return self.peek().text in ("f", "g", "u") and self.peek(1).text == "("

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


def _symbol(name: str) -> Expr:
    return _CONSTANTS.get(name, sympy.Symbol(name))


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
