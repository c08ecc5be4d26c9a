"""Reads the words of a shell script, with their quotes and `$` forms.

shlex cannot serve here: it drops the quotes, which decide whether `$x` is expanded and whether it is split.
Nor can tree-sitter-bash 0.25, which reads `a/$b/$c-$d.x` as two words and fails on a comment in backticks.
"""

import bisect
import re
from abc import ABC, abstractmethod

from grpo_cli.importing.shell.syntax import (
    Arithmetic,
    Block,
    Computed,
    Part,
    ScriptError,
    Text,
    Variable,
    Word,
)

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_WORD_ENDS = " \t\n;&|()<>"
_OUTPUT = Computed("the output of a command")


class WordReader(ABC):
    def __init__(self, text: str, first_line: int) -> None:
        self._text, self._at, self._first_line = text, 0, first_line
        self._line_ends = [found.start() for found in re.finditer("\n", text)]

    @abstractmethod
    def block_before(self, end: str) -> Block:
        """Reads statements, and the word or sign that closes them."""

    @property
    def line(self) -> int:
        return self._first_line + bisect.bisect_left(self._line_ends, self._at)

    def _peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self._text, self._at)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := self._peek(pattern):
            self._at = found.end()
        return found

    def _word(self) -> Word | None:
        start, line = self._at, self.line
        if self._take(r"[<>]\("):
            self.block_before(")")
            return Word((_OUTPUT,), line)
        parts = self._parts(_WORD_ENDS, is_quoted=False)
        return Word(parts, line) if self._at > start else None

    def _enclosed(self, end: str, *, is_quoted: bool) -> Word:
        line = self.line
        parts = self._parts(end, is_quoted=is_quoted)
        if not self._take(re.escape(end)):
            raise ScriptError(line, f"a closing {end} is missing; add it")
        return Word(parts, line)

    def _parts(self, ends: str, *, is_quoted: bool) -> tuple[Part, ...]:
        parts: list[Part] = []
        while self._at < len(self._text) and self._text[self._at] not in ends:
            if self._take(r"\\\n|\\\Z"):
                continue
            if escaped := self._take(r'\\([$`"\\])' if is_quoted else r"\\(.)"):
                parts.append(Text(escaped[1], is_quoted=True))
            elif self._take('"'):
                parts += self._enclosed('"', is_quoted=True).parts or [Text("", is_quoted=True)]
            elif not is_quoted and self._peek(r"\$?'"):
                parts.append(self._single_quoted())
            elif not is_quoted and self._peek("\xa0"):
                raise ScriptError(self.line, "this line has a no-break space; type a plain one")
            elif command := self._take(r"`([^`]*)`"):
                # A comment in backticks is the usual way to explain one line of a long command.
                parts += [] if command[1].lstrip().startswith("#") else [_OUTPUT]
            elif self._take(r"\$"):
                parts.append(self._after_dollar(is_quoted=is_quoted))
            elif plain := self._take(r"[\w./=,:+-]+|."):
                parts.append(Text(plain[0], is_quoted))
        return tuple(parts)

    def _single_quoted(self) -> Part:
        if found := self._take(r"'([^']*)'|\$'([^'\\]*)'"):
            return Text(found[1] or found[2] or "", is_quoted=True)
        if self._take(r"\$'(?:[^'\\]|\\.)*'"):
            return Computed("a $'...' text with escapes")
        raise ScriptError(self.line, "a closing ' is missing; add it")

    def _arithmetic(self) -> Word:
        """Starts after `((`."""
        line, depth = self.line, 0
        parts: list[Part] = []
        while True:
            parts += self._parts("()", is_quoted=True)
            if depth == 0 and self._take(r"\)\)"):
                return Word(tuple(parts), line)
            if not (bracket := self._take("[()]")):
                raise ScriptError(line, "a closing )) is missing; add it")
            depth += 1 if bracket[0] == "(" else -1
            parts.append(Text(bracket[0], is_quoted=True))

    def _after_dollar(self, *, is_quoted: bool) -> Part:
        if self._take(r"\(\("):
            return Arithmetic(self._arithmetic(), is_quoted)
        if self._take(r"\("):
            self.block_before(")")
            return _OUTPUT
        if name := self._take(rf"{NAME}|[0-9@*#?$!]"):
            return Variable(name[0], is_quoted)
        if found := self._take(
            rf"\{{({NAME}|[0-9]{{1,4}}|[@*#])(?:\[([@*]|[0-9]{{1,4}})\])?(:?[-=+?]|(?=\}}))"
        ):
            operand = self._enclosed("}", is_quoted=is_quoted)
            return Variable(found[1], is_quoted, found[2], found[3], operand)
        if self._take(r"\{"):
            self._enclosed("}", is_quoted=is_quoted)
            return Computed("a ${...} that cuts, counts or replaces")
        return Text("$", is_quoted)
