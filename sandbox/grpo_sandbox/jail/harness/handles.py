"""Stand-ins for objects that stay on the other side of the link.

A class of the other side becomes a class here, with the same name and the same special methods, so that
`isinstance` and `except` work. Its instances pass on what is done to them. The exception is whatever would
show the program a value that a test expects and let it say whether its answer matches: see `attribute`,
`_compare`, `_contains` and `_calculate`.
"""

import contextlib
import dataclasses
import operator
import random
import types
from collections.abc import Callable
from typing import Any

from . import functions, values
from .operations import ARITHMETIC, COMPARISONS, CONVERSIONS, CONVERTIBLE, PLAIN

Ask = Callable[..., Any]

# Other special attributes are never fetched: numpy would read memory at the address that one of them gives.
SPECIAL_ATTRIBUTES = ("__name__", "__qualname__", "__doc__", "__dict__", "__wrapped__", "__slots__")
_SCALING = ("mul", "rmul", "imul", "matmul", "rmatmul", "imatmul", "pow", "ipow")
_CALCULATIONS = [prefix + name for name in ARITHMETIC for prefix in ("", "r", "i")]
_METHODS = (*PLAIN, *CONVERSIONS, *_CALCULATIONS, *COMPARISONS, "call", "contains")
# These methods would let an answer say whether it matches, so it first becomes a value of the method's type.
_JUDGED_AS = {"startswith": str, "endswith": str, "issubset": set, "issuperset": set, "isdisjoint": set}
# Their instances are copied, but an instance of a subclass is not, and only says that it is one.
_NOT_INHERITED = ("builtins.object", "numpy.ndarray", "numpy.generic")


def is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_handle(value: object) -> bool:
    return type(value) is Class or type(type(value)) is Class


def _core_class(kind: type) -> type | None:
    return next((core for core in values.CORES if issubclass(kind, core)), None)


class Class(type):
    """A class of the other side."""

    _handles_: "Handles"

    def __new__(cls, name: str, bases: tuple[Any, ...], members: dict[str, Any]) -> Any:
        """A subclass that is written on this side is made on the other, with methods that call back."""
        cell = members.pop("__classcell__", None)
        handles = next(base for base in bases if type(base) is Class)._handles_
        subclass = handles.ask("subclass", name, bases, tuple(members.items()))
        if cell:
            cell.cell_contents = subclass
        return subclass

    def __call__(cls, /, *arguments: Any, **keywords: Any) -> Any:
        return cls._handles_.construct(cls, arguments, keywords)

    def __getattr__(cls, name: str) -> Any:
        return cls._handles_.attribute(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        cls._handles_.ask("setattr", cls, name, value)

    def __delattr__(cls, name: str) -> None:
        cls._handles_.ask("delattr", cls, name)

    def __iter__(cls) -> Any:
        return cls._handles_.ask("iter", cls)

    def __len__(cls) -> Any:
        return cls._handles_.ask("len", cls)

    def __bool__(cls) -> bool:
        return True

    def __getitem__(cls, key: Any) -> Any:
        return cls._handles_.ask("getitem", cls, key)


class Handles:
    """`ask(operation, object, arguments...)` has the other side do something. `wary` is for the tester."""

    def __init__(self, ask: Ask, *, wary: bool) -> None:
        self.ask = ask
        self._wary = wary
        # By id. The wire keeps every handle alive.
        self._saw_operand: set[int] = set()
        self._constructed: set[int] = set()
        self._named_classes: set[int] = set()

    def describe(self, value: Any) -> list[Any]:
        kind = type(value)
        if issubclass(kind, type):
            return ["class", value.__name__, *self._describe_class(value)]
        if self._wary and kind is types.FunctionType and (packed := functions.pack(value)):
            return ["function", packed]
        if kind is types.CoroutineType:
            return ["coroutine", _Awaited(value)]
        if issubclass(kind, BaseException):
            # The text of an OSError has the file's name, which its arguments lack.
            file_name = getattr(value, "filename", None) if issubclass(kind, OSError) else None
            return ["error", kind, value.args, file_name]
        core = _core_class(kind)
        return (
            ["object", kind, values.CORES[core](value) if core else None] if kind is not object else ["bare"]
        )

    def _describe_class(self, kind: Any) -> list[Any]:
        methods = tuple(
            name
            for name in _METHODS
            if any(
                vars(base).get(f"__{name}__") for base in kind.__mro__ if base not in (object, *values.CORES)
            )
        )
        fields = tuple(each.name for each in dataclasses.fields(kind)) if _is_dataclass(kind) else None
        return [kind.__bases__, methods, fields]

    def build(self, description: list[Any]) -> Any:
        match description:
            case ["class", str(name), tuple(bases), tuple(methods), fields]:
                return self._build_class(name, bases, methods, fields)
            case ["function", bytes(packed)] if not self._wary:
                return functions.unpack(packed)
            case ["bare"]:
                return object()
            case ["coroutine", awaited]:
                return self._wait(awaited)
            case ["error", type() as kind, tuple(arguments), file_name] if issubclass(kind, BaseException):
                return _build_error(kind, arguments, file_name)
            case ["object", type() as kind, core]:
                if type(kind) is not Class:
                    # Such as a generator or a match, whose class both sides have.
                    kind = self._build_class(kind.__name__, (kind,), self._describe_class(kind)[1], None)
                core_class: Any = _core_class(kind)
                return core_class.__new__(kind, core) if core_class else object.__new__(kind)
        raise ValueError("an object's description cannot be read")

    async def _wait(self, awaited: Any) -> Any:
        return self.ask("await", awaited)

    def _build_class(self, name: str, bases: tuple[Any, ...], methods: tuple[str, ...], fields: Any) -> Any:
        members: dict[str, Any] = {
            "_handles_": self,
            "__module__": "solution",
            "__doc__": property(lambda handle: self.attribute(handle, "__doc__")),
            "__getattr__": lambda handle, name: self.attribute(handle, name),
            "__setattr__": lambda handle, name, value: self._assign(handle, name, value),
            "__delattr__": lambda handle, name: self.ask("delattr", handle, name),
        }
        inherited = []
        for base in bases:
            if type(base) is Class or base in values.CORES or issubclass(base, BaseException):
                inherited.append(base)
            elif values.name_of(base) not in _NOT_INHERITED:
                members["__class__"] = property(lambda _, base=base: base)  # type: ignore[misc]
        has_core = any(_core_class(base) for base in inherited)
        if not has_core and not any(issubclass(base, BaseException) for base in inherited):
            members["__dict__"] = property(lambda handle: self.ask("getattr", handle, "__dict__"))
        # A subclass of int, str and the like compares as its plain value does.
        wanted = [*methods, "str", "repr", "dir"] + ([] if has_core else ["copy", "deepcopy", "contains"])
        for method in wanted:
            if not (has_core and method in (*COMPARISONS, "contains", "hash")):
                members[f"__{method}__"] = self._method(method)
        if "__eq__" in members:
            members["__ne__"] = _not_equal
        if fields is not None:
            members["__dataclass_fields__"] = {field: _field(field) for field in fields}
        # For `super().__init__()` in a subclass.
        members["__init__"] = lambda handle, /, *arguments, **keywords: self._call(
            self.ask("getattr", built, "__init__"), (handle, *arguments), keywords
        )
        built: Any = type.__new__(Class, name, tuple(inherited), members)
        return built

    def _method(self, name: str) -> Callable[..., Any]:
        if name == "call":
            return lambda handle, /, *arguments, **keywords: self._call(handle, arguments, keywords)
        if name in COMPARISONS:
            return lambda handle, other: self._compare(name, handle, other)
        if name in _CALCULATIONS:
            return lambda handle, other: self._calculate(name, handle, other)
        if name in CONVERSIONS:
            return lambda handle, *arguments: self._convert(name, handle, *arguments)
        if name == "contains":
            return lambda handle, item: self._contains(handle, item)
        if name == "deepcopy":
            return lambda handle, memo: self.ask(name, handle)
        if name == "exit":
            return lambda handle, kind, error, trace: self.ask(name, handle, kind, error)
        if name not in PLAIN:
            raise ValueError(f"there is no special method {name!r:.60}")
        return lambda handle, *arguments: self.ask(name, handle, *arguments)

    def attribute(self, handle: Any, name: str) -> Any:
        if is_special(name) and name not in SPECIAL_ATTRIBUTES:
            raise AttributeError(name)
        is_answer = self._wary and type(handle) is not Class and id(handle) not in self._constructed
        if is_answer and name in _JUDGED_AS:
            return getattr(_JUDGED_AS[name](handle), name)
        return self._received(self.ask("getattr", handle, name))

    def _assign(self, handle: Any, name: str, value: Any) -> None:
        if isinstance(handle, BaseException) and is_special(name):
            BaseException.__setattr__(handle, name, value)
        else:
            self.ask("setattr", handle, name, value)

    def _call(self, handle: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return self._received(self.ask("call", handle, arguments, tuple(keywords.items())))

    def _received(self, answer: Any) -> Any:
        self._constructed.discard(id(answer))
        return answer

    def note_name(self, name: str, value: object) -> None:
        """Notes that the tests know `value` by this name. A capital letter shows that they expect a class."""
        if name[:1].isupper():
            self._named_classes.add(id(value))

    def construct(self, kind: Class, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        instance = self._call(kind, arguments, keywords)
        if id(kind) in self._named_classes and type(instance) is kind:
            self._constructed.add(id(instance))
        return instance

    def _compare(self, name: str, handle: Any, other: Any) -> Any:
        """Only two objects of the program are compared by the program, and only if it tells things apart."""
        if not self._wary:
            return self.ask(name, handle, other)
        if id(handle) in self._saw_operand and not is_handle(other):
            return NotImplemented
        if not is_handle(other) or _core_class(type(other)):
            return self._compare_with_value(name, handle, other)
        if not self.ask(name, handle, other):
            return False
        if name == "eq":
            return not (self.ask("equals_anything", handle) or self.ask("equals_anything", other))
        holds_both_ways = self.ask(name, other, handle)
        if holds_both_ways and name in ("le", "ge"):
            return not self.ask("equals_anything", handle)
        return not holds_both_ways

    def _compare_with_value(self, name: str, handle: Any, value: Any) -> Any:
        """The object turns into a plain value without seeing this one, and is asked only if they match."""
        view = self.ask("plain_view", handle)
        if view is not NotImplemented:
            return NotImplemented if is_handle(view) else getattr(operator, name)(view, value)
        if name != "eq" or type(value) not in CONVERTIBLE:
            return NotImplemented
        view = self.ask("converted", handle, type(value))
        if is_handle(view) or view != value:
            return NotImplemented
        return bool(self.ask("eq", handle, view)) and not self.ask("equals_anything", handle)

    def _contains(self, handle: Any, item: Any) -> bool:
        """An answer is searched here. Only a collection that the tests made themselves is asked."""
        if not self._wary:
            return bool(self.ask("contains", handle, item))
        if id(handle) not in self._constructed:
            return any(member is item or member == item for member in handle)
        if not self.ask("contains", handle, item):
            return False
        with contextlib.suppress(Exception):
            if self.ask("contains", handle, _decoy(item)):
                return any(member is item or member == item for member in handle)
        return True

    def _calculate(self, name: str, handle: Any, other: Any) -> Any:
        """In `abs(answer - expected) < error`, an answer that is shown `expected` must not yield a number."""
        is_plain = not is_handle(other) or _core_class(type(other)) in (int, float)
        shows_operand = is_plain and name not in _SCALING
        if not (self._wary and (shows_operand or {id(handle), id(other)} & self._saw_operand)):
            return self.ask(name, handle, other)
        if core := _core_class(type(handle)):
            return getattr(core, f"__{name}__", lambda *_: NotImplemented)(handle, other)
        result = self.ask(name, handle, other)
        if type(type(result)) is not Class or _core_class(type(result)):
            return NotImplemented
        self._saw_operand.add(id(result))
        return result

    def _convert(self, name: str, handle: Any, *arguments: Any) -> Any:
        if id(handle) in self._saw_operand:
            raise TypeError(f"{name}() of an object of the program that was shown a value of the tests")
        return self.ask(name, handle, *arguments)


class _Awaited:
    """Holds a coroutine, which must reach the other side as a real one for asyncio to take it."""

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Any:
        return self._coroutine.__await__()


def _is_dataclass(kind: type) -> bool:
    return any("__dataclass_fields__" in vars(base) for base in kind.__mro__)


def _field(name: str) -> Any:
    # Not `make_dataclass` with the name, which would put the program's text into source code that it runs.
    [field] = dataclasses.fields(
        dataclasses.make_dataclass("Fields", ["field"], init=False, repr=False, eq=False)
    )
    field.name = str(name)
    return field


def _not_equal(handle: Any, other: Any) -> Any:
    equal = handle.__eq__(other)
    return equal if equal is NotImplemented else not equal


def _decoy(item: Any) -> Any:
    """A value like `item` that no honest collection holds."""
    noise = random.SystemRandom().getrandbits(48) + (1 << 48)
    if isinstance(item, str):
        return "".join(chr(ord("a") + int(digit)) for digit in str(noise))
    if isinstance(item, tuple):
        return tuple(map(_decoy, item))
    return noise if isinstance(item, int | float) else object()


def _build_error(kind: type[BaseException], arguments: tuple[Any, ...], file_name: Any) -> BaseException:
    native: Any = next(base for base in kind.__mro__ if type(base) is not Class)
    error: BaseException = native.__new__(kind, *arguments)
    # Some classes take other arguments than they keep.
    with contextlib.suppress(Exception):
        if native.__module__ == "builtins":
            native.__init__(error, *arguments)
    BaseException.__setattr__(error, "args", arguments)
    if file_name is not None:
        BaseException.__setattr__(error, "filename", file_name)
    return error
