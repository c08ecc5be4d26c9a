"""Finds what a text puts in its last box, or after GSM8K's `####`, without reading the maths."""

import re
from dataclasses import dataclass

HASHES = re.compile(r"(?<!#)####[ \t]*([^\n#]+)\s*\Z")
ONLY_SEPARATORS = re.compile(
    r"(?:[\s,;$*/{}]|\\[()\[\],; ]|\\q?quad|\\text|\b(?:and|or)\b|\b[A-Za-z](?:_\{?\w\}?)?\s*=)*+"
)
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_EMPTY_BOX = re.compile(r"\s*(?:(?:\\text\{)?(?:your |final )*answer\}?\s*)?", re.IGNORECASE)
_JOINS = re.compile(r"\b(?:and|or)\b|;")
_MOVES_ON = re.compile(
    r"[.!?]\s|\n|\b(?:but|so|then|thus|hence|therefore|which|wait|actually)\b", re.IGNORECASE
)
_MAX_JOINING_CHARACTERS = 60


@dataclass(frozen=True)
class Box:
    """A box, or several side by side, whose contents are then joined by "or"."""

    content: str | None
    """None if the box is never closed."""
    end: int
    to_last_brace: str
    """All from the opening brace to the text's last one: what was meant, if its braces do not match."""


def unemphasised(text: str) -> str:
    return re.sub(r"^(\*\*|__|\*|`)(.+)\1(\.?)$", r"\2\3", text.strip(), flags=re.DOTALL)


def last_box(text: str) -> Box | None:
    boxes: list[tuple[re.Match[str], int, str]] = []
    for opening in _BOX.finditer(text):
        if boxes and opening.start() < boxes[-1][1]:
            continue
        content, end = _content(text, opening.end())
        if content is None:
            return Box(None, end, _to_last_brace(text, opening))
        if not _EMPTY_BOX.fullmatch(content):
            boxes.append((opening, end, unemphasised(content)))
    if not boxes:
        return None
    opening, end, listed = boxes.pop()
    while boxes and _joins(text[boxes[-1][1] : opening.start()]):
        opening, _, content = boxes.pop()
        listed = f"{content} or {listed}"
    return Box(listed, end, _to_last_brace(text, opening))


def _to_last_brace(text: str, opening: re.Match[str]) -> str:
    return text[opening.end() + 1 :].rpartition("}")[0] if text.startswith("{", opening.end()) else ""


def _joins(between: str) -> bool:
    """Whether the text between two boxes makes them parts of one answer, or guesses."""
    if ONLY_SEPARATORS.fullmatch(between):
        return True
    is_short = len(between) <= _MAX_JOINING_CHARACTERS
    return is_short and _JOINS.search(between) is not None and not _MOVES_ON.search(between)


def _content(text: str, start: int) -> tuple[str | None, int]:
    if not text.startswith("{", start):
        bare = re.compile(r"-?[\d.]*").match(text, start)
        assert bare
        return bare[0], bare.end()
    depth = 0
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)
