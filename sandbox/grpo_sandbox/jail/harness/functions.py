"""Copies a callback of the tests to the program, so that the program's other processes can call it too.

Only a function that stands alone is copied: one that checks nothing and uses no variable of the tests.
"""

import builtins
import dis
import importlib
import marshal
import sys
import types
from collections.abc import Iterator
from typing import Any

_HOME = "callbacks_of_the_tests"
_SIMPLE = (type(None), bool, int, float, str)
_CHANGES_GLOBALS = ("STORE_GLOBAL", "DELETE_GLOBAL")


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def pack(function: types.FunctionType) -> bytes | None:
    """None if the function does not stand alone."""
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if function.__closure__ or vars(function) or any(type(each) not in _SIMPLE for each in defaults):
        return None
    modules = {}
    for instruction in _instructions(function.__code__):
        if (
            instruction.opname in _CHANGES_GLOBALS
            or "ASSERT" in f"{instruction.opname} {instruction.argrepr}".upper()
        ):
            return None
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            name = instruction.argval
            if type(module := function.__globals__.get(name)) is types.ModuleType:
                modules[name] = module.__name__
            elif name in function.__globals__ or not hasattr(builtins, name):
                return None
    return marshal.dumps((function.__code__, modules, function.__defaults__, function.__kwdefaults__))


def unpack(packed: bytes) -> Any:
    """Only the program's side may do this."""
    code, modules, defaults, keyword_defaults = marshal.loads(packed)
    names = {name: importlib.import_module(module) for name, module in modules.items()}
    function = types.FunctionType(code, names, argdefs=defaults)
    function.__kwdefaults__ = keyword_defaults
    # A pool pickles a function as its module and name.
    home = vars(sys.modules.setdefault(_HOME, types.ModuleType(_HOME)))
    function.__module__, function.__qualname__ = _HOME, code.co_name
    if function.__qualname__ in home:
        function.__qualname__ += f"_{len(home)}"
    home[function.__qualname__] = function
    return function
