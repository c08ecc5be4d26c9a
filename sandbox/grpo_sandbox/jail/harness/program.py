"""The program's process: runs the model's code when the tester says so, and then serves its requests."""

import builtins
import io
import os
import pkgutil
import sys
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from .link import Link
from .operations import OPERATIONS
from .relays import relay_logs, relay_warnings

_FILE_NAME = "solution.py"
_REAL_BUILTINS = frozenset([*vars(builtins), "__file__", "__builtins__"])


class _Printed(io.BytesIO):
    """Output on its way to the tester. Each write also goes to the real stream, which the jail limits."""

    def __init__(self, descriptor: int) -> None:
        super().__init__()
        self._descriptor = descriptor
        self.stream = io.TextIOWrapper(self, "utf-8", "backslashreplace")

    def fileno(self) -> int:
        return self._descriptor

    def write(self, data: Any) -> int:
        os.write(self._descriptor, data)
        return super().write(data)

    def close(self) -> None:
        """Stays open, because programs wrap the buffer anew and drop the old stream."""

    def take(self) -> str:
        for stream in (sys.stdout, sys.stderr):
            if type(stream) is io.TextIOWrapper and not stream.closed:
                stream.flush()
        text = self.getvalue().decode(errors="replace")
        self.seek(0)
        self.truncate()
        return text


class _Program(Link):
    def __init__(self, code: types.CodeType) -> None:
        super().__init__(is_tester=False)
        self._code = code
        self._module = sys.modules["solution"] = types.ModuleType("solution")
        self._module.__file__ = _FILE_NAME
        self._originals: dict[str, Any] = {}
        self._output, self._errors = _Printed(1), _Printed(2)
        sys.stdout, sys.stderr = self._output.stream, self._errors.stream
        own = (self.load, self.patch, self.restore, seed, move, subclass, relay_warnings, relay_logs)
        self._own: dict[str, Any] = {each.__name__: each for each in own}

    def perform(self, operation: str, arguments: Sequence[Any]) -> Any:
        return (self._own.get(operation) or OPERATIONS[operation])(*arguments)

    def end(self, reason: str) -> NoReturn:
        os._exit(0)

    def take_printed(self) -> tuple[str, str]:
        return self._output.take(), self._errors.take()

    def load(self, given: bytes, node_names: Sequence[str], names: Sequence[str]) -> tuple[Any, ...]:
        """Runs the program. Returns its module, and a pair of name and value for those names that it has."""
        offered = types.ModuleType("given")
        exec(given, vars(sys.modules.setdefault("given", offered)))
        offer(vars(offered))
        self.wire.node_classes = {name: getattr(offered, name) for name in node_names}
        namespace = vars(self._module)
        exec(self._code, namespace)
        for name in node_names:
            if isinstance(namespace.get(name), type):
                self.wire.node_classes[name] = namespace[name]
        return self._module, tuple((name, namespace[name]) for name in names if name in namespace)

    def patch(self, target: str, value: Any) -> None:
        """Replaces something such as `builtins.input`, as the tests have done on their side."""
        owner, _, name = target.rpartition(".")
        self._originals.setdefault(target, getattr(pkgutil.resolve_name(owner), name))
        setattr(pkgutil.resolve_name(owner), name, value)

    def restore(self, target: str) -> None:
        self.patch(target, self._originals[target])


def seed(module: str, arguments: Sequence[Any], keywords: Any) -> None:
    pkgutil.resolve_name(module).seed(*arguments, **dict(keywords))


def move(folder: str, variables: Any) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)


def subclass(name: str, bases: tuple[type, ...], members: Any) -> type:
    def as_member(value: Any) -> Any:
        if type(value).__name__ == "function":
            return lambda *arguments, **keywords: value(*arguments, **keywords)
        return property(value.fget, value.fset) if type(value).__name__ == "property" else value

    return types.new_class(name, bases, {}, lambda body: body.update({k: as_member(v) for k, v in members}))


def offer(names: dict[str, Any]) -> None:
    """Makes names usable in the program, but not part of it: an imported `gcd` must not pass for its own."""
    vars(builtins).update({name: value for name, value in names.items() if name not in _REAL_BUILTINS})


def main(code: types.CodeType, preamble: dict[str, Any]) -> NoReturn:
    offer(preamble)
    sys.set_int_max_str_digits(0)
    _Program(code).serve()
