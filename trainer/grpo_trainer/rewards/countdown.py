"""Countdown: reach a target with each given number once. An expression is parsed, and never evaluated."""

import ast
import contextlib
import json
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from grpo_trainer.core.errors import RewardError

MAX_EXPRESSION_CHARS = 500
_TOLERANCE = Fraction(1, 10**5)
_OPERATIONS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def problem_of(row: Mapping[str, Any]) -> tuple[list[Fraction], Fraction]:
    """Reads a row's numbers and target. A CSV cell holds the numbers as text."""
    numbers, target = row.get("nums"), row.get("target")
    with contextlib.suppress(ValueError, TypeError, ZeroDivisionError):
        listed = json.loads(numbers) if isinstance(numbers, str) else numbers
        if isinstance(listed, list) and listed:
            return [Fraction(str(number)) for number in listed], Fraction(str(target))
    raise RewardError(
        f"countdown needs a list of numbers in 'nums' and a number in 'target', such as [3, 4] and 7; the "
        f"row has {numbers!r:.60} and {target!r:.60}."
    )


def answer_in(reply: str) -> str | None:
    """The inside of the first pair of answer tags after the thinking."""
    _, opened, rest = reply.rpartition("</think>")[2].partition("<answer>")
    answer, closed, _ = rest.partition("</answer>")
    return answer if opened and closed else None


def _value(node: ast.expr, used: list[Fraction]) -> Fraction:
    if isinstance(node, ast.BinOp):
        return _OPERATIONS[type(node.op)](_value(node.left, used), _value(node.right, used))
    if isinstance(node, ast.UnaryOp):
        return _OPERATIONS[type(node.op)](_value(node.operand, used))
    if not isinstance(node, ast.Constant):
        raise ValueError
    used.append(Fraction(str(node.value)))
    return used[-1]


def is_solution(answer: str | None, numbers: Sequence[Fraction], target: Fraction) -> bool:
    text = " ".join((answer or "").split())
    if len(text) > MAX_EXPRESSION_CHARS or not re.fullmatch(r"[0-9 .()+\-*/]+", text):
        return False
    used: list[Fraction] = []
    try:
        value = _value(ast.parse(text, mode="eval").body, used)
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return False
    return sorted(used) == sorted(numbers) and abs(value - target) < _TOLERANCE
