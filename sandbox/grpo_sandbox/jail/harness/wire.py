"""Turns objects into JSON and back, for one side of the link.

A value is a JSON atom, `[kind, parts...]` for an immutable value, or `[number]` for an object with an
identity. A message describes each such object when it first crosses. A container is copied, and its content
follows in a flat list, so that neither cycles nor long chains recurse. Any other object stays where it is.
"""

import contextlib
import itertools
import json
import math
import pkgutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from . import values

_SMALL = 1 << 256
_ATOMS = {type(None), bool, float, str}
_CONSTANTS = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder(parse_constant=_CONSTANTS.__getitem__).decode

# Between calls, a side may change a container that it kept. So many of the latest small ones are watched.
_WATCHED = 32
_WATCHED_CHARACTERS = 4096
_FORGET_AFTER_CHARACTERS = 1 << 20


class StandIns(Protocol):
    """Describes objects that stay on this side, and builds what stands in for those of the other."""

    def describe(self, value: Any) -> list[Any]: ...
    def build(self, description: list[Any]) -> Any: ...


@dataclass(slots=True)
class _Entry:
    value: Any
    mutable: values.Mutable | None = None
    digest: int | None = None
    """Of the content that both sides last agreed on."""

    def is_unused(self) -> bool:
        # One reference is this entry's, and one is the argument's.
        return sys.getrefcount(self.value) <= 2


class Wire:
    """The tester numbers its objects from 1 up, and the program from -1 down."""

    def __init__(self, stand_ins: StandIns, *, is_tester: bool) -> None:
        self.node_classes: dict[str, type] = {}
        self._stand_ins = stand_ins
        self._is_tester = is_tester
        self._fresh = itertools.count(1) if is_tester else itertools.count(-1, -1)
        self._entries: dict[int, _Entry] = {}
        self._numbers: dict[int, int] = {}
        self._watched: dict[int, None] = {}
        self._characters = 0
        self._described: dict[int, list[Any]] = {}
        self._reached: list[int] = []
        self._unbuilt: dict[int, list[Any]] = {}
        self._unpacking = 0

    def is_lent(self, value: object) -> bool:
        """Whether this is an object of this side that the other has a handle to."""
        number = self._numbers.get(id(value))
        return number is not None and self._is_own(number) and self._entries[number].mutable is None

    def pack(self, value: object, also: Iterable[int] = ()) -> bytes:
        """The message holds what has changed in the containers that `value` reaches, and in `also`."""
        forgotten = self._forget_unused()
        self._reached = []
        encoded = self._encode(value)
        self._reached += also
        contents: dict[int, str | None] = {}
        self._add_contents(contents, deep=True)
        reached = list(contents)
        # While a message is being unpacked, its containers are not yet what they should be.
        if not self._unpacking:
            self._watched = {n: None for n in self._watched if not self._entries[n].is_unused()}
            self._reached = list(self._watched)
            self._add_contents(contents, deep=False)
        changed = [(number, text) for number, text in contents.items() if text is not None]
        for number, text in changed:
            self._agree(number, text)
        described, self._described = self._described, {}
        return _to_json([forgotten, list(described.items()), changed, reached, encoded]).encode()

    def unpack(self, message: bytes) -> tuple[Any, list[int]]:
        """The value, and the numbers of the containers that it reaches."""
        forgotten, described, changed, reached, encoded = _from_json(message.decode())
        for number in () if self._is_tester else forgotten:
            self._forget(number)
        for number, description in described:
            if self._is_own(number) or number in self._entries:
                raise ValueError("an object was described twice")
            self._unbuilt[number] = description
        self._unpacking += 1
        try:
            for number, _ in described:
                self._entry(number)
            # A node may be hashed by its fields, so it is filled before the sets that hold it.
            for number, text in sorted(changed, key=lambda pair: self._entry(pair[0]).mutable != values.NODE):
                entry = self._entry(number)
                if entry.mutable is None:
                    raise ValueError("only a container has content")
                entry.mutable.fill(entry.value, self._decode_all(_from_json(text)))
                self._agree(number, text)
            return self._decode(encoded), [int(number) for number in reached]
        finally:
            self._unpacking -= 1

    def _is_own(self, number: int) -> bool:
        return (number > 0) == self._is_tester

    def _add_contents(self, contents: dict[int, str | None], *, deep: bool) -> None:
        """Gives None for a container that has not changed. Unless `deep`, it follows only new ones."""
        while self._reached:
            number = self._reached.pop()
            entry = self._entries.get(number)
            if number in contents or entry is None or entry.mutable is None:
                continue
            known = len(self._reached)
            text = _to_json(self._encode_all(entry.mutable.items(entry.value)))
            contents[number] = None if hash(text) == entry.digest else text
            if not deep:
                self._reached[known:] = [n for n in self._reached[known:] if n in self._described]

    def _agree(self, number: int, text: str) -> None:
        self._entries[number].digest = hash(text)
        self._characters += len(text)
        self._watched.pop(number, None)
        if len(text) <= _WATCHED_CHARACTERS:
            self._watched[number] = None
            if len(self._watched) > _WATCHED:
                del self._watched[next(iter(self._watched))]

    def _forget_unused(self) -> list[int]:
        """Now and then the tester lets go of containers that its tests have dropped, and says so."""
        due = max(_FORGET_AFTER_CHARACTERS, 16 * len(self._entries))
        if not self._is_tester or self._unpacking or self._characters < due:
            return []
        self._characters = 0
        forgotten = []
        for number in list(self._entries):
            if self._entries[number].mutable and self._entries[number].is_unused():
                self._forget(number)
                forgotten.append(number)
        return forgotten

    def _forget(self, number: int) -> None:
        del self._numbers[id(self._entries.pop(number).value)]
        self._watched.pop(number, None)

    def _remember(self, number: int, value: object, mutable: values.Mutable | None) -> None:
        self._entries[number] = _Entry(value, mutable)
        self._numbers[id(value)] = number

    def _encode_all(self, items: Any) -> Any:
        kinds = set(map(type, items))
        if kinds <= _ATOMS or (kinds == {int} and min(items) > -_SMALL and max(items) < _SMALL):
            return items
        return [self._encode(item) for item in items]

    def _encode(self, value: Any) -> Any:
        if type(value) in _ATOMS or (type(value) is int and -_SMALL < value < _SMALL):
            return value
        if (number := self._numbers.get(id(value))) is None:
            kind = values.kind_of(value)
            if immutable := values.IMMUTABLES.get(kind):
                return [kind, *self._encode_all(immutable.parts(value))]
            if name := self._shared_name(value):
                return ["name", name]
            number = self._introduce(value, kind)
        self._reached.append(number)
        return [number]

    def _introduce(self, value: Any, kind: str) -> int:
        mutable = values.MUTABLES.get(kind)
        if mutable:
            description = [kind, *mutable.settings(value)]
        elif type(value).__name__ in self.node_classes and not isinstance(value, type):
            mutable, description = values.NODE, ["node", type(value).__name__]
        else:
            description = ["handle", *self._stand_ins.describe(value)]
        number = next(self._fresh)
        self._remember(number, value, mutable)
        self._described[number] = self._encode_all(description)
        return number

    def _shared_name(self, value: Any) -> str | None:
        """The name of a class or function that the other side has too, and may look up."""
        if not self._is_tester:
            is_class = issubclass(type(value), type)
            return (
                name if is_class and values.harmless_class(name := values.name_of(value)) is value else None
            )
        with contextlib.suppress(AttributeError, ImportError, ValueError, TypeError):
            if callable(value) and value.__module__.partition(".")[0] in (*sys.stdlib_module_names, "numpy"):
                name = values.name_of(value)
                return name if (values.harmless_class(name) or pkgutil.resolve_name(name)) is value else None
        return None

    def _decode_all(self, items: list[Any]) -> list[Any]:
        if set(map(type, items)) <= {*_ATOMS, int}:
            return list(items)
        return [self._decode(item) for item in items]

    def _decode(self, encoded: Any) -> Any:
        if type(encoded) in _ATOMS or type(encoded) is int:
            return encoded
        kind, *parts = encoded
        if type(kind) is int:
            return self._entry(kind).value
        if kind != "name":
            return values.IMMUTABLES[kind].build(*self._decode_all(parts))
        found = values.harmless_class(parts[0])
        if found is None and self._is_tester:
            raise ValueError(f"the tests do not take {parts[0]!r:.60} from the program")
        return found or pkgutil.resolve_name(parts[0])

    def _entry(self, number: int) -> _Entry:
        if number in self._unbuilt:
            kind, *details = self._decode_all(self._unbuilt.pop(number))
            if kind == "handle":
                self._remember(number, self._stand_ins.build(details), None)
            elif kind == "node":
                self._remember(number, values.NODE.empty(self.node_classes[details[0]]), values.NODE)
            else:
                self._remember(number, values.MUTABLES[kind].empty(*details), values.MUTABLES[kind])
        return self._entries[number]
