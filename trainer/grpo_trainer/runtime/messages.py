"""What ranks send each other, as MessagePack. Unlike a pickle, it cannot name a function to call."""

import dataclasses
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from pydantic import BaseModel

_OWN_PACKAGES = ("grpo_api.", "grpo_trainer.")
_PLAIN = (str, bytes, int, float, list)


def _name_of(value: object) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _tagged(tag: str, *parts: object) -> list[object]:
    """A type that MessagePack lacks travels as a list that starts with its tag."""
    return [msgpack.ExtType(0, tag.encode()), *parts]


def _flattened(value: Any, unknown: Callable[[Any], object]) -> object:
    if isinstance(value, tuple) and not hasattr(value, "_fields"):
        return _tagged("tuple", *value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return _tagged("ndarray", value.dtype.str, list(value.shape), value.tobytes())
    if isinstance(value, array):
        return _tagged("array", value.typecode, value.tobytes())
    if type(value).__module__.startswith(_OWN_PACKAGES):
        if dataclasses.is_dataclass(value):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return _tagged("dataclass", _name_of(value), *fields)
        if isinstance(value, BaseModel):
            return _tagged("model", _name_of(value), value.model_dump(by_alias=True, exclude_unset=True))
        if isinstance(value, Enum):
            return _tagged("enum", _name_of(value), value.value)
        if isinstance(value, tuple):
            return _tagged("namedtuple", _name_of(value), *value)
    match value:
        case np.bool_() | np.integer() | np.floating():
            return value.item()
        case Enum():
            return _tagged("value", value.value)
        case int() if type(value) is int:  # of more than 64 bits
            return _tagged("int", hex(value))
        case tuple() | set() | frozenset():
            return _tagged(next(k.__name__ for k in (tuple, set, frozenset) if isinstance(value, k)), *value)
        case range():
            return _tagged("range", value.start, value.stop, value.step)
        case Counter():
            return _tagged("counter", dict(value))
        case Mapping():
            return dict(value)
        case Path():
            return _tagged("path", str(value))
        case datetime():
            return _tagged("datetime", value.isoformat())
    plain = next((kind for kind in _PLAIN if isinstance(value, kind)), None)
    return plain(value) if plain else unknown(value)


def _own_class(name: str, is_of_its_kind: Callable[[type], bool]) -> Any:
    """Nothing is imported: every rank runs the same code, and so has each class that another can send."""
    module, _, attribute = name.partition(":")
    found = vars(sys.modules[module]).get(attribute) if module in sys.modules else None
    if not (isinstance(found, type) and found.__module__.startswith(_OWN_PACKAGES) and is_of_its_kind(found)):
        raise ValueError(f"A message from another rank names {name!r:.200}, which is none of our records.")
    return found


def _dataclass(name: str, *values: object) -> object:
    kind = _own_class(name, dataclasses.is_dataclass)
    record = object.__new__(kind)  # without its __init__ and __post_init__
    for field, value in zip(dataclasses.fields(kind), values, strict=True):
        object.__setattr__(record, field.name, value)
    return record


def _subclass(name: str, base: type) -> Any:
    return _own_class(name, lambda kind: issubclass(kind, base))


_BUILDERS: dict[bytes, Callable[..., object]] = {
    b"array": array,
    b"counter": Counter,
    b"dataclass": _dataclass,
    b"datetime": datetime.fromisoformat,
    b"enum": lambda name, value: _subclass(name, Enum)(value),
    b"frozenset": lambda *items: frozenset(items),
    b"int": partial(int, base=16),
    b"model": lambda name, fields: _subclass(name, BaseModel).model_validate(fields),
    b"namedtuple": lambda name, *items: tuple.__new__(_subclass(name, tuple), items),
    b"ndarray": lambda dtype, shape, data: np.frombuffer(data, dtype).reshape(shape).copy(),
    b"path": Path,
    b"range": range,
    b"set": lambda *items: set(items),
    b"tuple": lambda *items: items,
    b"value": lambda value: value,
}


def _restored(items: list[Any]) -> object:
    is_tagged = items and isinstance(items[0], msgpack.ExtType)
    return _BUILDERS[items[0].data](*items[1:]) if is_tagged else items


def refuse(value: object) -> object:
    raise TypeError(f"A {_name_of(value)} cannot be sent to another rank. Send plain data or a dataclass.")


def encode(value: object, unknown: Callable[[Any], object] = refuse) -> bytes:
    """Takes plain data, arrays and this project's own records. `unknown` replaces anything else."""
    flatten = partial(_flattened, unknown=unknown)
    data: bytes = msgpack.packb(value, default=flatten, strict_types=True, unicode_errors="surrogatepass")
    return data


def decode(data: bytes | memoryview) -> Any:
    return msgpack.unpackb(data, list_hook=_restored, strict_map_key=False, unicode_errors="surrogatepass")
