"""Reads sums, products, integrals, limits and derivatives.

None is worked out, since an answer that repeats the question would then be right. Each becomes an unknown
function of its body and bounds, with a standard name for its variable.
"""

import re
from abc import ABC

import sympy

from grpo_trainer.rewards.maths.formulas import FormulaParser
from grpo_trainer.rewards.maths.numeric import INDEX
from grpo_trainer.rewards.maths.values import Expr, UnreadableError

_DIFFERENTIALS = ("d", r"\partial")
_OPERATORS = (r"\sum", r"\prod", r"\int", r"\lim")


class CalculusParser(FormulaParser, ABC):
    """Adds the operators of calculus to the formulas."""

    _open_integrals = 0

    def _at_factor(self) -> bool:
        return not self._at_differential() and (self.peek().text in _OPERATORS or super()._at_factor())

    def _at_differential(self) -> bool:
        return self._open_integrals > 0 and self.peek().text == "d" and self.peek(1).kind == "letter"

    def _construct(self, sign: str) -> Expr:
        if sign in (r"\sum", r"\prod"):
            return self._series(sign)
        if sign == r"\int":
            return self._integral()
        if sign == r"\lim":
            return self._limit()
        if sign == r"\frac" and self._at_derivative():
            return self._derivative()
        return super()._construct(sign)

    def _letter(self) -> Expr:
        if self.peek().kind != "letter":
            raise UnreadableError("a variable is missing")
        return self._variable(self.advance().text)

    def _series(self, sign: str) -> Expr:
        self.expect("_")
        self.expect("{")
        index = self._letter()
        is_endless = self.expect("=", ">=") == ">="
        start = self.sum()
        self.expect("}")
        if not is_endless:
            self.expect("^")
        end = sympy.oo if is_endless else self._argument()
        return _bound(sign, INDEX, index, self._product(), start, end)

    def _integral(self) -> Expr:
        bounds = {}
        while script := self.take("_", "^"):
            bounds[script] = self._signs() * self._argument()
        if len(bounds) == 1:
            raise UnreadableError("an integral over a region is not read")
        ends = [bounds["_"], bounds["^"]] if bounds else []
        if self.peek().text == r"\frac" and (self.peek(2).text, self.peek(4).text) == ("d", "}"):
            # The differential is the numerator, as in \int \frac{dx}{x}.
            self.position += 3
            variable = self._letter()
            self.expect("}")
            body = 1 / self._argument()
        else:
            self._open_integrals += 1
            body = sympy.S.One if self._at_differential() else self.sum()
            if not self._at_differential():
                raise UnreadableError("an integral has no differential")
            self._open_integrals -= 1
            self.advance()
            variable = self._letter()
        # With no bounds, it is a function of its variable.
        return _bound(r"\int", "variable", variable, body, *(ends or [variable]))

    def _limit(self) -> Expr:
        self.expect("_")
        self.expect("{")
        variable = self._letter()
        self.expect(r"\to")
        target = self.sum()
        side = self.take("from above", "from below") or ""
        self.expect("}")
        return _bound(rf"\lim {side}", "variable", variable, self._product(), target)

    def _at_derivative(self) -> bool:
        start = self.position
        if self.peek().text != "{" or self.peek(1).text not in _DIFFERENTIALS:
            return False
        top = self._spelling()
        is_derivative = self.peek(1).text in _DIFFERENTIALS and self.peek(2).kind == "letter"
        bottom = self._spelling()
        self.position = start
        return is_derivative and not re.search("[-+]", re.sub(r"\(.*\)", "", top) + bottom)

    def _derivative(self) -> Expr:
        top, bottom = self._spelling(), self._spelling()
        if re.fullmatch(r"(?:d|partial)(?:\^\w)?", top):
            return sympy.Function(f"{top}/{bottom}")(self._power())
        return sympy.Symbol(f"{top}/{bottom}")


def _bound(operator: str, kind: str, variable: Expr, body: Expr, *bounds: Expr) -> Expr:
    inner = [symbol for symbol in body.free_symbols if symbol.name.startswith(f"{kind} ")]
    renamed = body.xreplace({variable: sympy.Symbol(f"{kind} {len(inner)}")})
    return sympy.Function(operator)(renamed, *bounds)
