"""Holds a script's variables, and expands words with them. The real environment is never read."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count, takewhile

from grpo_api.credentials import is_secret
from grpo_cli.importing.shell.arithmetic import calculated
from grpo_cli.importing.shell.syntax import (
    Arithmetic,
    Assignment,
    Computed,
    ScriptError,
    Text,
    Variable,
    Word,
)
from grpo_cli.importing.shell.unknowns import unknown, why_unknown
from grpo_cli.importing.shell.words import NAME

_MOST_CHARS = 2**22
# A shell, a login or a scheduler sets these, so that their absence from the script says nothing.
_SET_OUTSIDE = re.compile(r"HOME|PWD|USER|HOSTNAME|RANDOM|BASH_SOURCE|SLURM_\w+|[0?$!]")


@dataclass(frozen=True)
class _Piece:
    text: str
    is_quoted: bool
    starts_word: bool = False


def how_to_give(name: str) -> str:
    return f"add --set {name}=VALUE" if re.fullmatch(rf"{NAME}|[1-9]", name) else "write its value there"


class Variables:
    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        """These hold over the script's own assignments."""
        self._chars_left = _MOST_CHARS
        self.values: dict[str, tuple[str, ...]] = {}
        """A plain variable is an array of one item."""
        self.arguments = tuple(given[name] for name in takewhile(given.__contains__, map(str, count(1))))
        self.read: set[str] = set()
        self.taken_as_unset: dict[str, None] = {}

    def _items(self, name: str) -> tuple[str, ...] | None:
        self.read.add(name)
        if name in ("@", "*"):
            return self.arguments
        if name == "#":
            return (str(len(self.arguments)),)
        if name.isdigit():
            return self.arguments[int(name) - 1 : int(name)] or None
        items = (self._given[name],) if name in self._given else self.values.get(name)
        if items and len(items) == 1 and not why_unknown(items[0]) and is_secret(name, items[0]):
            return (unknown(f"${name} looks like a secret, which is never copied; write a value there"),)
        return items

    def _chosen_items(self, variable: Variable) -> tuple[str, ...] | None:
        items = self._items(variable.name)
        if items is None or variable.name in ("@", "*"):
            return items
        if variable.index in ("@", "*"):
            return tuple(items[0].split()) if variable.name in self._given else items
        if len(items) == 1 and why_unknown(items[0]):  # it may stand for an array of any length
            return items
        index = int(variable.index or 0)
        return items[index : index + 1] or None

    def _variable(self, variable: Variable, target: str | None, *, is_test: bool) -> Iterator[_Piece]:
        name, operator, items = variable.name, variable.operator, self._chosen_items(variable)
        has_fallback = operator.endswith(("-", "=", "+"))
        if items is None and (has_fallback or (is_test and not _SET_OUTSIDE.fullmatch(name))):
            self.taken_as_unset[name] = None
            items = ()
        elif items is None:
            items = (unknown(f"${name} is not set in the script; {how_to_give(name)}"),)
        is_set = any(items) if operator.startswith(":") else bool(items)
        is_known = not any(map(why_unknown, items))
        if variable.operand and operator.endswith("=") and not is_set:
            self.assign(Assignment(name, variable.operand))
            items = self.values[name]
        elif variable.operand and operator.endswith("-" if not is_set else "+") and is_known:
            yield _Piece("", variable.is_quoted)
            yield from self._pieces(variable.operand, target, is_test=is_test, is_operand=True)
            return
        is_list = "@" in (name, variable.index)
        if not is_list:
            items = (" ".join(items),)
        for at, item in enumerate(items):
            yield _Piece(item, variable.is_quoted, starts_word=at > 0)

    def _computed(self, what: str, line: int, target: str | None) -> str:
        if target:
            cause = f"${target} is set on line {line} from {what}, which is not worked out here"
            return unknown(f"{cause}; {how_to_give(target)}")
        return unknown(f"line {line} has {what}, which is not worked out here; write its value there")

    def _arithmetic(self, expression: Word, target: str | None) -> str:
        def filled_in(found: re.Match[str]) -> str:
            reference = Word((Variable(found[0], is_quoted=True),), expression.line)
            return f"({self.text(reference)})"

        text = self.text(expression, target)
        if not why_unknown(text):
            text = re.sub(rf"\b{NAME}", filled_in, text)
        if reason := why_unknown(text):
            return unknown(reason)
        if (number := calculated(text)) is None:
            return self._computed("arithmetic beyond + - * / % on whole numbers", expression.line, target)
        return str(number)

    def _pieces(
        self, word: Word, target: str | None, *, is_test: bool = False, is_operand: bool = False
    ) -> Iterator[_Piece]:
        for part in word.parts:
            match part:
                case Text():
                    pieces = [_Piece(part.text, part.is_quoted or not is_operand)]
                case Variable():
                    pieces = list(self._variable(part, target, is_test=is_test))
                case Arithmetic():
                    pieces = [_Piece(self._arithmetic(part.expression, target), part.is_quoted)]
                case Computed():
                    pieces = [_Piece(self._computed(part.what, word.line, target), is_quoted=True)]
            self._chars_left -= sum(len(piece.text) + 1 for piece in pieces)
            if self._chars_left < 0:
                raise ScriptError(
                    word.line, f"variables expand to over {_MOST_CHARS:,} characters; use fewer"
                )
            yield from pieces

    def text(self, word: Word, target: str | None = None, *, is_test: bool = False) -> str:
        """Expands a word without splitting it. `target` is the variable that gets the result.

        In a test, a variable that the script does not set counts as empty.
        """
        pieces = self._pieces(word, target, is_test=is_test)
        return "".join(" " * piece.starts_word + piece.text for piece in pieces)

    def fields(self, word: Word) -> list[str]:
        """Expands a word to the arguments that a command gets for it."""
        fields: list[str] = []
        is_open = False
        for piece in self._pieces(word, None):
            stretches = [piece.text] if piece.is_quoted else re.split("[ \t\n]+", piece.text)
            for at, stretch in enumerate(stretches):
                is_open = is_open and at == 0 and not piece.starts_word
                if is_open:
                    fields[-1] += stretch
                elif stretch or piece.is_quoted:
                    fields.append(stretch)
                    is_open = True
        return fields

    def assign(self, assignment: Assignment) -> None:
        name, value = assignment.name, assignment.value
        old = self.values.get(name, ()) if assignment.appends else ()
        if isinstance(value, tuple):
            self.values[name] = (*old, *(field for word in value for field in self.fields(word)))
            return
        if value.parts[:1] == (Text("~", is_quoted=False),):
            value = Word((Variable("HOME", is_quoted=True), *value.parts[1:]), value.line)
        self.values[name] = ("".join(old[:1]) + self.text(value, name), *old[1:])

    def forget(self, name: str, cause: str) -> None:
        self.values[name] = (unknown(f"${name} {cause}; {how_to_give(name)}"),)
