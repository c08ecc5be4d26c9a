"""Decides which of the names that tests use are the program's.

A program must not be able to redefine what the tests judge it with, such as `sorted` or `math`. So it
supplies only names that the tests leave undefined, and a builtin's name only where the task asks for that.
"""

import ast
import builtins
import importlib
import symtable
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from grpo_trainer.rewards.code.statements import PROGRAM_MODULE, Statement, dotted, join, syntax_error

_BUILTINS = {*vars(builtins), "__file__", "__builtins__", "__class__", "__annotations__"} - {"_"}
# Tests often use these without importing them, because the data set's own solution did.
_MODULES = {
    *("array", "bisect", "cmath", "collections", "copy", "datetime", "decimal", "fractions", "functools"),
    *("heapq", "io", "itertools", "json", "math", "operator", "os", "random", "re", "statistics", "string"),
    *("sys", "time", "typing", "unittest"),
}
_LIBRARIES = {"np": "import numpy as np", "numpy": "import numpy", "pytest": "import pytest"}
_HELPERS = {
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque", "namedtuple"), "collections"),
    **dict.fromkeys(
        ("ceil", "fabs", "floor", "inf", "isclose", "isinf", "isnan", "nan", "pi", "sqrt"), "math"
    ),
    **dict.fromkeys(("Any", "Callable", "Dict", "List", "Optional", "Tuple", "Union"), "typing"),
    "Decimal": "decimal",
    "Fraction": "fractions",
    "deepcopy": "copy",
}
# Builtins that build a test's arguments or look at its result more often than they are the task.
_INCIDENTAL = {
    *("all", "any", "bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "int"),
    *("isinstance", "iter", "len", "list", "object", "range", "set", "str", "tuple", "type"),
}


class Names(NamedTuple):
    of_program: set[str]
    imports: list[str]
    """Statements that give the tests what they use without importing it."""


def resolve(statements: Sequence[Statement], where: str) -> Names:
    undefined = _undefined(statements, where)
    wanted = undefined - _BUILTINS
    imports = {name: line for name in sorted(wanted) if (line := _import_for(name, statements, wanted))}
    wanted -= imports.keys()
    asked = _asked_builtins(statements, undefined & _BUILTINS, wanted, set(imports))
    return Names(wanted | asked, list(imports.values()))


def _undefined(statements: Sequence[Statement], where: str) -> set[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            # Only compiling finds faults such as a `return` outside a function.
            compile(source := join(statements), "tests", "exec", dont_inherit=True)
            tables = [symtable.symtable(source, "tests", "exec")]
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise syntax_error(where, error) from None
    used, bound = set(), set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or (symbol.is_global() and not symbol.is_local()):
                if symbol.is_referenced():
                    used.add(symbol.get_name())
                if symbol.is_assigned() or symbol.is_imported():
                    bound.add(symbol.get_name())
    return used - bound


def _import_for(name: str, statements: Sequence[Statement], wanted: set[str]) -> str | None:
    if name in _LIBRARIES:
        return _LIBRARIES[name]
    users = [each for each in statements if name in each.reads]
    calls = [call for each in users for call in each.calls if _is(call.func, name)]
    if name in _HELPERS:
        return f"from {_HELPERS[name]} import {name}" if _is_helper(name, users, wanted) else None
    if name not in _MODULES or calls:
        return None
    nodes = (node for each in statements for node in each.nodes)
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and _is(node.value, name)}
    return f"import {name}" if used and used <= set(dir(importlib.import_module(name))) else None


def _is_helper(name: str, users: Sequence[Statement], wanted: set[str]) -> bool:
    """Whether a library's name is used to judge the program, and is not the task, as a `Counter` may be."""
    nodes = [node for each in users for node in each.nodes]
    called = [node for node in nodes if isinstance(node, ast.Call) and _is(node.func, name)]
    if not called:
        return bool(wanted - {name}) or any(isinstance(node, ast.arg) for node in nodes)
    if any(_names(call) & (wanted - {name}) for call in called):
        return True
    compared = (_names(node) for node in nodes if isinstance(node, ast.Compare))
    return any(name in names and names & (wanted - _HELPERS.keys()) for names in compared)


def _is(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _asked_builtins(
    statements: Sequence[Statement], used: set[str], wanted: set[str], modules: set[str]
) -> set[str]:
    """An assertion that uses only builtins, such as `assert sum(10, 15) == 6`, must test one of them."""
    imports = [node for each in statements for node in each.nodes if isinstance(node, ast.ImportFrom)]
    has_subject = bool(wanted) or any(
        node.module == PROGRAM_MODULE and node.names[0].name != "*" for node in imports
    )
    has_subject |= any(PROGRAM_MODULE in each.reads for each in statements)
    asked: set[str] = set()
    on_variables: set[str] = set()
    tools: set[str] = set()
    for node in (node for each in statements for node in each.nodes):
        if isinstance(node, ast.Assert):
            names = _names(node.test)
            if has_subject and not names <= used | modules:
                tools |= names
            elif subject := _subject(node.test, used):
                (asked if names <= used | modules else on_variables).add(subject)
    if has_subject:
        return asked - tools - _INCIDENTAL
    # As in `result = sum(10, 15)`, or `self.assertEqual(sum(10, 15), 6)`.
    values = (
        node.value
        for each in statements
        for node in each.nodes
        if isinstance(node, ast.Assign | ast.Expr) and dotted(node.value) != "print"
    )
    assigned = {_subject(value, used) for value in values} - {""}
    likeliest = (each - _INCIDENTAL for each in (asked, assigned, on_variables))
    return next(filter(None, likeliest), asked | on_variables)


def _subject(test: ast.expr, builtin_names: set[str]) -> str:
    """The innermost builtin that is called on the left of a comparison."""
    while isinstance(test, ast.Compare):
        test = test.left
    called = [name for name in _called(test) if name in builtin_names]
    return next((name for name in called if name not in _INCIDENTAL), called[0] if called else "")


def _called(node: ast.AST) -> Iterator[str]:
    if not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            yield from _called(child)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        yield node.func.id
