"""What one side may ask the other to do with an object."""

import copy
import functools
import importlib
import operator
import os
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

ARITHMETIC = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)
COMPARISONS = ("eq", "lt", "le", "gt", "ge")

# Each has a special method of the same name, and shows the object nothing that a test expects of it.
PLAIN: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (len, iter, next, reversed, str, repr, format, hash, dir)},
    **{name: getattr(operator, name) for name in ("getitem", "setitem", "delitem", "neg", "pos", "invert")},
    "enter": lambda manager: type(manager).__enter__(manager),
    "exit": lambda manager, kind, error: type(manager).__exit__(manager, kind, error, None),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "fspath": os.fspath,
}
CONVERSIONS: dict[str, Callable[..., Any]] = {
    **{each.__name__: each for each in (abs, bool, int, float, complex, round)},
    "index": operator.index,
}
# How an object turns into a value of the type that it is compared with.
CONVERTIBLE: dict[type, Callable[[Any], Any]] = {
    **{kind: kind for kind in (float, complex, str, list, tuple, set, dict)},
    int: lambda value: int(value) if hasattr(value, "__int__") else float(value),
}


def _plain_view(value: Any) -> Any:
    """The list, dict or set that a collection of another class is equal to."""
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__:
        if isinstance(value, Mapping):
            return dict(value.items())
        if isinstance(value, Set):
            return set(value)
        if isinstance(value, Sequence):
            text = getattr(value, "data", None)
            return text if isinstance(text, str) else list(value)
    return NotImplemented


def _converted(value: Any, kind: type) -> Any:
    try:
        return CONVERTIBLE[kind](value)
    except Exception:
        return NotImplemented


def _equals_anything(value: Any) -> bool:
    """Whether it equals a new object, or one of its own class with other fields."""
    decoys = [object()]
    fields = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    try:
        twin = object.__new__(type(value))
        for name in fields:
            object.__setattr__(twin, name, object())
        decoys += [twin] if fields else []
    except (TypeError, AttributeError):
        pass
    return any(_equals(value, decoy) for decoy in decoys)


def _equals(value: Any, decoy: Any) -> bool:
    try:
        return bool(value == decoy)
    except Exception:
        return False


@functools.cache
def _loop() -> Any:
    return importlib.import_module("asyncio").new_event_loop()


OPERATIONS: dict[str, Callable[..., Any]] = {
    **PLAIN,
    **CONVERSIONS,
    **{name: getattr(operator, f"__{name}__") for name in (*ARITHMETIC, *COMPARISONS, "contains")},
    **{f"i{name}": getattr(operator, f"__i{name}__") for name in ARITHMETIC},
    **{f"r{name}": lambda right, left, name=name: OPERATIONS[name](left, right) for name in ARITHMETIC},
    **{each.__name__: each for each in (getattr, setattr, delattr)},
    "call": lambda function, arguments, keywords: function(*arguments, **dict(keywords)),
    "plain_view": _plain_view,
    "converted": _converted,
    "equals_anything": _equals_anything,
    "await": lambda awaitable: _loop().run_until_complete(awaitable),
}
