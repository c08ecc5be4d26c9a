"""Finds the program in a reply."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass

from grpo_trainer.rewards.code.drafts import Draft, replaces

_ALIASES = {
    "python": ("py", "py3", "python3", "pypy", "pypy3"),
    "cpp": ("c++", "cc", "cxx"),
    "javascript": ("js", "node"),
    "typescript": ("ts",),
    "bash": ("sh", "shell"),
    "rust": ("rs",),
    "go": ("golang",),
    "csharp": ("c#", "cs"),
}
_LANGUAGES = {alias: language for language, aliases in _ALIASES.items() for alias in aliases}

_OPENING = re.compile(r"(?P<fence>(?<!`)`{3,}+|^[ \t]*+~{3,}+)(?P<info>[^`\n]{0,200})\n", re.MULTILINE)
_ONE_NAME = re.compile(r"\s*[A-Za-z][\w+#]*\s*")
_INTRODUCES_DATA = re.compile(
    r"(?im)^\W*(?:(?:sample|example|expected)\s+)?(?:input|output|usage)\W*\d*\W*\Z"
)
_HEADING_CHARACTERS = 80


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    closed: bool
    heading: str
    """The text just before it."""


def language_named(name: str) -> str:
    """One name for all spellings of a language: `Python 3`, `py`, `C++17`."""
    found = re.search(r"[a-z][a-z+#]*", name.lower())
    return _LANGUAGES.get(found[0], found[0]) if found else ""


def blocks(text: str) -> Iterator[Block]:
    """The fenced blocks that hold something. The last may run to the end of the text."""
    position = 0
    while opening := _OPENING.search(text, position):
        before = text[text.rfind("\n", 0, opening.start()) + 1 : opening.start()]
        if (
            before.strip()
            and not _ONE_NAME.fullmatch(opening["info"])
            and not before.rstrip().endswith((":", ">"))
        ):
            # Prose that mentions a fence.
            position = opening.end()
            continue
        fence = opening["fence"].strip()
        run = f"(?<!{fence[0]}){fence}{fence[0]}*+"
        # A fence in the middle of a line, as in print("```"), is part of the program.
        closing = re.compile(rf"^[ \t]*+{run}|{run}(?=[ \t\r]*+(?:$|</answer>))", re.MULTILINE).search(
            text, opening.end()
        )
        code = (
            text[opening.end() : closing.start()] if closing else text[opening.end() :].split("</answer>")[0]
        )
        if code.strip():
            heading = text[max(0, opening.start() - _HEADING_CHARACTERS) : opening.start()]
            unnamed = "text" if _INTRODUCES_DATA.search(heading) else ""
            language = language_named(opening["info"]) or unnamed
            yield Block(language, _outdent(code), closing is not None, heading)
        position = closing.end() if closing else len(text)


def _outdent(code: str) -> str:
    """Removes the indent of a block inside a list item, and touches no other block."""
    indent = re.match(r"(?:[ \t\r]*+(?:#[^\n]*+)?\n)*+([ \t]*)", code)
    return re.sub(f"(?m)^{indent[1]}", "", code) if indent and indent[1] else code


def find_last_block(reply: str, language: str) -> str | None:
    """The last block in the language, or else the last that names none, whatever it holds."""
    return max(reversed(found), key=_rank).code if (found := _candidates(reply, language)) else None


def find_program(
    reply: str, language: str, *, names: Set[str] = frozenset(), has_input: bool = False
) -> str | None:
    """As `find_last_block`, but passes over blocks that only quote an earlier program or show its use.

    `names` are what the tests ask of the program, and `has_input` says that they supply standard input. No
    block is run to make the choice, so a reply gets one try however many programs it holds.
    """
    candidates = _candidates(reply, language)
    if len(candidates) < 2:
        return candidates[0].code if candidates else None
    chosen, program = candidates[0], Draft(candidates[0].code, language)
    for block in candidates[1:]:
        if _rank(block) >= _rank(chosen):
            later = Draft(block.code, language, block.heading)
            if replaces(later, program, names=names, has_input=has_input):
                chosen, program = block, later
    return chosen.code


def _candidates(reply: str, language: str) -> list[Block]:
    """Blocks between answer tags come before others."""
    _, opened, tail = reply.rpartition("<answer>")
    for text in (tail.partition("</answer>")[0] if opened else "", reply):
        if candidates := [block for block in blocks(text) if block.language in (language, "")]:
            return candidates
    return []


def _rank(block: Block) -> tuple[bool, bool]:
    """A block that names its language comes before one that does not, and then one that was not cut short."""
    return bool(block.language), block.closed
