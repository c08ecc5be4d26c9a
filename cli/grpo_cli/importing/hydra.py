"""A config of Hydra, whose `${...}` are resolved only where they are read.

OmegaConf parses and evaluates them, but the look-ups are ours. Its own resolvers are global, read the
environment, and put no bound on what a few lines can expand to.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import grammar_parser
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.overrides import assign
from grpo_api.yaml_files import MAX_VALUES
from grpo_cli.importing.source import Options, Source

MAX_TEXT_CHARS = 65536
MAX_EXPANDED_CHARS = 2**22
_MAX_PRODUCT = 2**63

Parts = tuple[str, ...]


@dataclass(frozen=True)
class Unknown:
    """This stands for a value that a script would compute. Reading it is an error."""

    reason: str
    """The cause and the fix."""


class _Unresolvable(Exception):
    """The cause and the fix. Whoever catches it knows the key."""


@dataclass(frozen=True)
class _Node:
    parts: Parts
    value: Any

    @property
    def key(self) -> str:
        return ".".join(self.parts)

    def child(self, name: str) -> "_Node | None":
        if isinstance(self.value, dict) and name in self.value:
            return _Node((*self.parts, name), self.value[name])
        if isinstance(self.value, list) and name in map(str, range(len(self.value))):
            return _Node((*self.parts, name), self.value[int(name)])
        return None

    def __str__(self) -> str:
        """OmegaConf calls this to put a value into a text."""
        raise _Unresolvable(f"{self.key} is a map or a list, and cannot be part of a text; name one value")


def _multiplied(arguments: tuple[Any, ...]) -> int:
    try:
        first, second = (int(float(each) if isinstance(each, str) else each) for each in arguments)
    except (TypeError, ValueError, OverflowError):
        raise _Unresolvable("mul takes two whole numbers, as in ${mul:8,${batch_size}}") from None
    if abs(first * second) >= _MAX_PRODUCT:
        raise _Unresolvable("the product of mul is too large; check its two numbers")
    return first * second


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every value that is not a map with keys, by its dotted key, as it is written."""
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


class Config:
    """Keys are dotted, and may lead through references. A reference that cannot be resolved raises
    InputError, but only when it is read."""

    def __init__(self, source: Source) -> None:
        self._path, self._root = source.path, _Node((), source.values)
        self._resolved: dict[Parts, _Node] = {}
        self._open: list[_Node] = []
        self._values_left, self._chars_left = MAX_VALUES, MAX_EXPANDED_CHARS
        self.read: set[str] = set()
        """The keys that have been looked at, with those that references led through."""

    def get(self, key: str) -> Any:
        """The value, with every reference within it resolved. None if there is no such key."""
        self._values_left = MAX_VALUES
        try:
            return None if (node := self._find(key)) is None else self._expanded(node)
        except RecursionError:
            raise self._error(key, "it holds a reference to itself; write a value there") from None

    def place(self, key: str) -> str | None:
        """Where the value of a key is written, which is where to change it. It resolves nothing within."""
        return None if (node := self._find(key)) is None else node.key

    def unread(self) -> list[str]:
        return [key for key, _ in leaves(self._root.value) if key not in self.read]

    def _error(self, key: str, message: str) -> InputError:
        return InputError(f"{self._path}: {key}: {message}.")

    def _find(self, key: str) -> _Node | None:
        try:
            return self._walk(tuple(key.split(".")))
        except RecursionError:
            raise self._error(key, "its references lead through too many keys; write its value") from None

    def _walk(self, parts: Parts) -> _Node | None:
        node = self._root
        for name in parts:
            if (child := node.child(name)) is None:
                return None
            node = self._followed(child)
        return node

    def _expanded(self, node: _Node) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise self._error(node.key, f"references to it expand to over {MAX_VALUES:,} values; use fewer")
        if not isinstance(node.value, dict | list):
            return node.value
        names = node.value if isinstance(node.value, dict) else map(str, range(len(node.value)))
        items = {name: self._expanded(self._followed(child)) for name in names if (child := node.child(name))}
        return items if isinstance(node.value, dict) else list(items.values())

    def _followed(self, node: _Node) -> _Node:
        """The node that this one refers to, or else this one with its text filled in."""
        self.read.add(node.key)
        if isinstance(node.value, Unknown):
            raise self._error(node.key, node.value.reason)
        if node.value == "???":
            raise self._error(node.key, "??? marks a value that must be given; write it")
        if not (isinstance(node.value, str) and "${" in node.value):
            return node
        if node in self._open:
            circle = " -> ".join(each.key for each in (*self._open[self._open.index(node) :], node))
            raise self._error(node.key, f"its references go in a circle ({circle}); write a value for one")
        if node.parts not in self._resolved:
            self._open.append(node)
            try:
                self._resolved[node.parts] = self._evaluated(node)
            except _Unresolvable as error:
                raise self._error(node.key, str(error)) from None
            except (OmegaConfBaseException, ValueError):  # their messages quote values
                form = "${a.b}, ${a.${b}} or ${mul:2,${a}}"
                raise self._error(node.key, f"not a valid reference; write it as {form}") from None
            finally:
                self._open.pop()
        return self._resolved[node.parts]

    def _evaluated(self, node: _Node) -> _Node:
        targets: list[_Node | None] = []

        def look_up(key: Any, _memo: object) -> Any:
            is_inside = key.relative_dots <= len(node.parts)
            start = node.parts[: -key.relative_dots] if key.relative_dots else ()
            if not is_inside or (target := self._walk((*start, *key.parts))) is None:
                raise _Unresolvable(f"it refers to {key.raw[:200]}, which is not in the file; add that key")
            return found(target)

        def found(target: _Node) -> Any:
            targets.append(target)
            if isinstance(target.value, dict | list):
                return target
            self._count(str(target.value))
            return target.value

        def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
            if name == "oc.select" and len(args) in (1, 2):
                key = str(args[0])
                dots = len(key) - len(key.lstrip("."))
                start = node.parts[:-dots] if dots else ()
                if target := self._walk((*start, *key[dots:].split("."))):
                    return found(target)
                targets.append(None)
                return args[1] if len(args) == 2 else None
            if name != "mul":
                raise _Unresolvable(f"the resolver {name[:80]} is not run here; write the value itself")
            targets.append(None)
            return _multiplied(args)

        self._count(node.value)
        tree: Any = grammar_parser.parse(node.value)
        value = GrammarVisitor(look_up, call, None).visit(tree)
        # The outermost reference is looked up last.
        is_reference = tree.getChild(0).getChildCount() == 1 and targets
        return targets[-1] if is_reference and targets[-1] else _Node(node.parts, value)

    def _count(self, text: str) -> None:
        self._chars_left -= len(text)
        if len(text) > MAX_TEXT_CHARS or self._chars_left < 0:
            limits = f"{MAX_TEXT_CHARS:,} characters for one text, and {MAX_EXPANDED_CHARS:,} in all"
            raise _Unresolvable(f"references may expand to {limits}; write less")


def with_overrides(source: Source, options: Options) -> tuple[Source, Options]:
    """A dotted `--set` goes to the config if the config has that key, and otherwise to the spec."""
    values: Json = copy.deepcopy(source.values)
    written = dict(leaves(values))
    for key in written.keys() & options.fields.keys():
        assign(values, key, options.fields[key])
    fields = {path: value for path, value in options.fields.items() if path not in written}
    return replace(source, values=values), replace(options, fields=fields)
