"""The values that cross as copies: how each is taken apart into simpler ones, and put together again."""

import array
import builtins
import collections
import datetime
import decimal
import fractions
import importlib
import pathlib
import re
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Immutable(NamedTuple):
    parts: Callable[[Any], Any]
    build: Callable[..., Any]


class Mutable(NamedTuple):
    """`fill` changes an object in place, so that whoever holds it sees what the other side did to it."""

    items: Callable[[Any], Any]
    empty: Callable[..., Any]
    fill: Callable[[Any, list[Any]], None]
    settings: Callable[[Any], tuple[Any, ...]] = lambda _: ()
    """The arguments of `empty`."""


def _attributes(kind: type, names: str) -> Immutable:
    return Immutable(lambda value: [getattr(value, name) for name in names.split()], kind)


def _text(kind: type) -> Immutable:
    return Immutable(lambda value: [str(value)], kind)


def _pairs(mapping: Any) -> list[Any]:
    return [*mapping.keys(), *mapping.values()]


def _unpair(items: list[Any]) -> dict[Any, Any]:
    half = len(items) // 2
    return dict(zip(items[:half], items[half:], strict=True))


def _fill_mapping(mapping: Any, items: list[Any]) -> None:
    mapping.clear()
    for key, value in _unpair(items).items():
        mapping[key] = value


def _fill_sequence(sequence: Any, items: list[Any]) -> None:
    sequence.clear()
    sequence.extend(items)


def _fill_set(members: set[Any], items: list[Any]) -> None:
    members.clear()
    members.update(items)


def _fill_array(target: Any, items: list[Any]) -> None:
    target[:] = array.array(target.typecode, items)


def _fields(node: Any) -> list[Any]:
    slots = {name: getattr(node, name) for name in getattr(node, "__slots__", ()) if hasattr(node, name)}
    return _pairs(slots | getattr(node, "__dict__", {}))


def _fill_node(node: Any, items: list[Any]) -> None:
    getattr(node, "__dict__", {}).clear()
    for name, value in _unpair(items).items():
        if not name.startswith("__"):
            object.__setattr__(node, name, value)


def _numpy_empty(dtype: str, shape: tuple[int, ...]) -> Any:
    numpy = importlib.import_module("numpy")
    if numpy.dtype(dtype).kind not in NUMPY_KINDS:
        raise ValueError(f"an array of {dtype} cannot cross")
    return numpy.zeros(shape, dtype)


def _numpy_items(values: Any) -> list[Any]:
    return [values.shape, *(values.flat if values.dtype.hasobject else [values.tobytes()])]


def _fill_numpy(target: Any, items: list[Any]) -> None:
    shape, *content = items
    if target.shape != shape:
        target.resize(shape, refcheck=True)
    if target.dtype.hasobject:
        for index, item in enumerate(content):
            target.flat[index] = item
    elif target.size:
        target[...] = sys.modules["numpy"].frombuffer(content[0], target.dtype).reshape(shape)


def _numpy_scalar(dtype: str, content: bytes) -> Any:
    holder = _numpy_empty(dtype, ())
    _fill_numpy(holder, [(), content or bytes(holder.itemsize)])
    return holder[()]


NUMPY_KINDS = "biufcmMSUO"
_CLOCK = "hour minute second microsecond tzinfo"

# By the name of the exact type. An instance of a subclass is not a plain value.
IMMUTABLES = {
    "builtins.int": Immutable(lambda value: [hex(value)], lambda text: int(text, 16)),
    "builtins.tuple": Immutable(list, lambda *items: items),
    "builtins.frozenset": Immutable(list, lambda *items: frozenset(items)),
    "builtins.bytes": Immutable(lambda value: [value.hex()], bytes.fromhex),
    "builtins.complex": _attributes(complex, "real imag"),
    "builtins.range": _attributes(range, "start stop step"),
    "builtins.slice": _attributes(slice, "start stop step"),
    "builtins.ellipsis": Immutable(lambda _: [], lambda: ...),
    "builtins.NotImplementedType": Immutable(lambda _: [], lambda: NotImplemented),
    "decimal.Decimal": _text(decimal.Decimal),
    "fractions.Fraction": _attributes(fractions.Fraction, "numerator denominator"),
    "datetime.date": _attributes(datetime.date, "year month day"),
    "datetime.time": _attributes(datetime.time, _CLOCK),
    "datetime.datetime": _attributes(datetime.datetime, f"year month day {_CLOCK}"),
    "datetime.timedelta": _attributes(datetime.timedelta, "days seconds microseconds"),
    "datetime.timezone": Immutable(lambda zone: zone.__getinitargs__(), datetime.timezone),
    "zoneinfo.ZoneInfo": Immutable(
        lambda zone: [zone.key], lambda key: importlib.import_module("zoneinfo").ZoneInfo(key)
    ),
    "uuid.UUID": Immutable(
        lambda value: [str(value)], lambda text: importlib.import_module("uuid").UUID(text)
    ),
    f"{pathlib.PosixPath.__module__}.PosixPath": _text(pathlib.PosixPath),
    "re.Pattern": Immutable(lambda pattern: [pattern.pattern, pattern.flags], re.compile),
    "numpy.generic": Immutable(lambda value: [value.dtype.str, value.tobytes()], _numpy_scalar),
}
MUTABLES = {
    "builtins.list": Mutable(lambda items: items, list, _fill_sequence),
    "builtins.dict": Mutable(_pairs, dict, _fill_mapping),
    "builtins.set": Mutable(list, set, _fill_set),
    "builtins.bytearray": Mutable(list, bytearray, _fill_sequence),
    "array.array": Mutable(list, array.array, _fill_array, lambda items: (items.typecode,)),
    "collections.deque": Mutable(list, collections.deque, _fill_sequence, lambda items: ((), items.maxlen)),
    "collections.Counter": Mutable(_pairs, collections.Counter, _fill_mapping),
    "collections.OrderedDict": Mutable(_pairs, collections.OrderedDict, _fill_mapping),
    "collections.defaultdict": Mutable(
        _pairs, collections.defaultdict, _fill_mapping, lambda mapping: (mapping.default_factory,)
    ),
    "types.SimpleNamespace": Mutable(_fields, types.SimpleNamespace, _fill_node),
    "numpy.ndarray": Mutable(
        _numpy_items, _numpy_empty, _fill_numpy, lambda values: (values.dtype.str, values.shape)
    ),
}
# An instance of a class that both sides define, such as ListNode.
NODE = Mutable(_fields, object.__new__, _fill_node)

# The plain value inside an instance of a subclass, read without calling the subclass's methods.
CORES: dict[type, Callable[[Any], Any]] = {
    int: int.__int__,
    float: float.__float__,
    str: str.__str__,
    bytes: bytes.__bytes__,
    tuple: lambda value: tuple(tuple.__iter__(value)),
    frozenset: lambda value: frozenset(frozenset.__iter__(value)),
}

_OTHER_CLASSES = {
    f"builtins.{kind.__name__}": kind
    for kind in (bool, float, str, object, types.NoneType, types.GeneratorType)
} | {"re.Match": re.Match}
_MODULES_OF_ERRORS = (
    *("binascii", "_csv", "_queue", "configparser", "dataclasses", "decimal", "io", "json.decoder"),
    *("numpy.linalg", "queue", "re", "sqlite3", "statistics", "struct", "subprocess", "zlib"),
)


def name_of(kind: Any) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def kind_of(value: object) -> str:
    """The key of the value's type in the tables above, if it is in one."""
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(type(value), numpy.ndarray | numpy.generic):
        numbers: Any = value
        if numbers.dtype.kind not in NUMPY_KINDS:
            return ""
        return "numpy.ndarray" if isinstance(value, numpy.ndarray) else "numpy.generic"
    return name_of(type(value))


def harmless_class(name: str) -> type | None:
    """The class of this name, if the tests may take it from the program: a plain value's, or an error's."""
    if name in _OTHER_CLASSES:
        return _OTHER_CLASSES[name]
    module, _, short = name.rpartition(".")
    is_plain = name in IMMUTABLES or name in MUTABLES
    if not (is_plain or module == "builtins" or module in _MODULES_OF_ERRORS):
        return None
    found = getattr(builtins if module == "builtins" else importlib.import_module(module), short, None)
    if not isinstance(found, type):
        return None
    is_error = issubclass(found, Exception) or found in (BaseException, SystemExit)
    return found if is_plain or (is_error and not issubclass(found, BaseExceptionGroup)) else None
