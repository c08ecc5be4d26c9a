"""Keeps programs from the graders that evaluate an answer as Python.

The sandbox guards the machine, but not the score: a program that a grader runs can read the gold answer from
the grader's own variables, or have SymPy solve the problem. Each form here is too poor to name either.
"""

import re
from collections.abc import Callable

_ARITHMETIC = re.compile(r"[0-9\s+\-*/().]+", re.ASCII)
_GRID_OR_LIST = re.compile(r"""[0-9A-Z_\s\[\](),'"]+""", re.ASCII)
_ALGEBRA = re.compile(r"[0-9A-Za-z\s+\-*/^().,]+", re.ASCII)
_ATTRIBUTE, _WORD = re.compile(r"\.\s*[A-Za-z]"), re.compile("[A-Za-z]{2,}")
_TRIGONOMETRY = ("sin", "cos", "tan", "cot", "sec", "csc")
_MATHS_WORDS = {
    *("abs", "Abs", "cbrt", "exp", "ln", "log", "pi", "Rational", "sqrt"),
    *(form.format(name) for name in _TRIGONOMETRY for form in ("{}", "a{}", "{}h", "a{}h")),
}


def _is_formula(answer: str) -> bool:
    has_known_words = _MATHS_WORDS.issuperset(_WORD.findall(answer))
    return has_known_words and bool(_ALGEBRA.fullmatch(answer)) and not _ATTRIBUTE.search(answer)


FORMS: dict[str, Callable[[str], object]] = {
    "countdown": _ARITHMETIC.fullmatch,
    "puzzle24": _ARITHMETIC.fullmatch,
    "binary_matrix": _GRID_OR_LIST.fullmatch,
    "n_queens": _GRID_OR_LIST.fullmatch,
    "spiral_matrix": _GRID_OR_LIST.fullmatch,
    "string_insertion": _GRID_OR_LIST.fullmatch,
    "intermediate_integration": _is_formula,
    "polynomial_multiplication": _is_formula,
    "simple_integration": _is_formula,
}
"""The tasks whose graders evaluate text, each with the test that its answers must pass."""


def may_be_graded(task: str, answer: str) -> bool:
    return task not in FORMS or bool(FORMS[task](answer))
