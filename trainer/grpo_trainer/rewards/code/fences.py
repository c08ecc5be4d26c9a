"""Finds the program in a reply."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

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
            yield Block(language_named(opening["info"]) or unnamed, _outdent(code), closing is not None)
        position = closing.end() if closing else len(text)


def _outdent(code: str) -> str:
    """Removes the indent of a block inside a list item, and touches no other block."""
    indent = re.match(r"(?:[ \t\r]*+(?:#[^\n]*+)?\n)*+([ \t]*)", code)
    return re.sub(f"(?m)^{indent[1]}", "", code) if indent and indent[1] else code


def find_program(reply: str, language: str) -> str | None:
    """The last block in the language, or else the last that names none.

    Blocks between answer tags come before others, and closed blocks before one that was cut short.
    """
    _, opened, tail = reply.rpartition("<answer>")
    for text in (tail.partition("</answer>")[0] if opened else "", reply):
        candidates = [block for block in blocks(text) if block.language in (language, "")]
        if candidates:
            return max(reversed(candidates), key=lambda block: (bool(block.language), block.closed)).code
    return None
