"""Finds the one answer that a text ends on. Which one that is never depends on the gold answer."""

import re

from grpo_trainer.rewards.maths import prose
from grpo_trainer.rewards.maths.reading import read
from grpo_trainer.rewards.maths.values import Relation, Unordered, Value, Words

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*")
_BETWEEN_LISTED_BOXES = re.compile(
    r"(?:[\s,;$*/]|\\[()\[\],; ]|\\q?quad|\\text|[{}]|\b(?:and|or|maybe|perhaps|possibly)\b"
    r"|\b[A-Za-z](?:_\{?\w\}?)?\s*=)*"
)
_HASHES = re.compile(r"(?<!#)####[ \t]*([^\n#]+)\s*\Z")
_RETRACTION = re.compile(
    r"(?:^|(?<=[.!?] ))(?:(?:wait|no|hmm|oh|oops|actually|but|sorry)\W+)*"
    r"(?:(?:that|this)(?:.s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|I made (?:a mistake|an error)|I was wrong|scratch that)",
    re.IGNORECASE | re.MULTILINE,
)
_PLACEHOLDERS = {
    "n/a",
    "na",
    "nan",
    "null",
    "none",
    "proof",
    "notfound",
    "not found",
    "unknown",
    "tbd",
    "todo",
}
_MAX_BARE_GOLD_WORDS = 2


def final_answer(reply: str) -> Value | None:
    """The answer in the last answer tags, or else the last one boxed, announced or plainly stated."""
    _, opened, tail = reply.rpartition("<answer>")
    inside, closed, _ = tail.partition("</answer>")
    if opened:
        return _conclusion(inside, marked=True) if closed else _boxed(inside)[0]
    return _conclusion(reply, marked=False)


def gold_answer(gold: str) -> Value | None:
    """The answer in a cell of the data: a whole solution, or the answer alone."""
    gold = gold.rpartition("</think>")[2].strip()
    if gold.lower() in _PLACEHOLDERS:
        return None
    if _BOX.search(gold) and not _HASHES.search(gold):
        return _boxed(gold)[0]
    whole = read(gold)
    if whole is None or (_longest_phrase(whole) and re.search(r"\d", gold) and "\\text" not in gold):
        return final_answer(gold) if re.search(r"[A-Za-z]{2}\s|####|<answer>", _without_latex(gold)) else None
    if "\\text" not in gold and _longest_phrase(whole) > _MAX_BARE_GOLD_WORDS:
        return prose.announced(gold)
    return whole


def _without_latex(text: str) -> str:
    return re.sub(r"\\text\w*\{[^{}]*\}|\\[A-Za-z]+", "", text)


def _longest_phrase(value: Value) -> int:
    if isinstance(value, Unordered):
        return max(map(_longest_phrase, value.items), default=0)
    if isinstance(value, Relation):
        return _longest_phrase(value.sides[0])
    return sum(len(word) > 1 for word in value.text.split()) if isinstance(value, Words) else 0


def _conclusion(text: str, *, marked: bool) -> Value | None:
    text = _RETRACTION.split(text)[-1].strip()
    if (hashes := _HASHES.search(text)) and (value := read(hashes[1])) and not _longest_phrase(value):
        return value
    boxed, end = _boxed(text)
    if end:
        # A remark after the box, such as "the answer is correct", does not replace it.
        later = prose.announced(text[end:])
        return later if later is not None and not _longest_phrase(later) else boxed
    if prose.announces(text):
        return prose.announced(text)
    value = prose.whole(text) or prose.stated(text)
    # Between answer tags, as in a box, `3 + 4` is meant as the answer.
    return value or (read(prose.unemphasised(text)) if marked else None)


def _boxed(text: str) -> tuple[Value | None, int]:
    """What the last box holds, and where it ends (0 with no box). Boxes side by side are one list."""
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if boxes and box.start() < boxes[-1][1]:
            continue
        content, end = _box_content(text, box.end())
        if content is None:
            return None, len(text)
        if content.strip():
            boxes.append((box.start(), end, content))
    if not boxes:
        return None, 0
    start, end, listed = boxes.pop()
    while boxes and _BETWEEN_LISTED_BOXES.fullmatch(text, boxes[-1][1], start):
        start, _, content = boxes.pop()
        listed = f"{content} or {listed}"
    return read(listed), end


def _box_content(text: str, start: int) -> tuple[str | None, int]:
    """None for a box that is never closed."""
    if not text.startswith("{", start):
        bare = re.compile(r"-?[\d.]*").match(text, start)
        assert bare
        return bare[0], bare.end()
    depth = 0
    for brace in re.compile(r"\\.|[{}]", re.DOTALL).finditer(text, start):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return text[start + 1 : brace.start()], brace.end()
    return None, len(text)
