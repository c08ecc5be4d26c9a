"""Works out the shell's arithmetic on whole numbers."""

import ast
import operator
import warnings
from collections.abc import Callable

_LARGEST = 2**63


def _divided(first: int, second: int) -> int:
    """The shell rounds towards zero."""
    return first // second if (first < 0) == (second < 0) else -(-first // second)


_OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divided,
    ast.Mod: lambda first, second: first - second * _divided(first, second),
}


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(number)):
            result = number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            result = -_value(operand)
        case ast.BinOp(left=ast.Constant(value=int(base)), op=ast.Pow(), right=right):
            if not 0 <= (exponent := _value(right)) < 64:
                raise ValueError
            result = base**exponent
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            result = _OPERATORS[type(sign)](_value(left), _value(right))
        case _:
            raise ValueError
    if abs(result) >= _LARGEST:
        raise ValueError
    return result


def calculated(expression: str) -> int | None:
    """None for anything but whole numbers with `+ - * / % **` and brackets."""
    compact = " ".join(expression.split())
    # Python raises to a power before it negates, and the shell after.
    if compact.startswith("-") and "**" in compact:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return _value(ast.parse(compact, mode="eval").body)
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return None
