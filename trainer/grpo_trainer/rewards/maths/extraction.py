"""Finds the one answer that a text ends on. Which one that is never depends on the gold answer."""

import re

from grpo_trainer.rewards.maths import prose
from grpo_trainer.rewards.maths.reading import read
from grpo_trainer.rewards.maths.values import Relation, Unordered, Value, Words

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s*")
_ONLY_SEPARATORS = re.compile(
    r"(?:[\s,;$*/{}]|\\[()\[\],; ]|\\q?quad|\\text|\b(?:and|or)\b|\b[A-Za-z](?:_\{?\w\}?)?\s*=)*+"
)
_EMPTY_BOX = re.compile(r"\s*(?:(?:\\text\{)?(?:your |final )*answer\}?\s*)?", re.IGNORECASE)
# Notation for what was asked, which need not be read for the value after it to be.
_ASKED_FOR = re.compile(
    r"\s*(?:\\displaystyle\s*)?"
    r"(?:\\(?:sum|prod|i*int|lim|max|min|sup|inf|det|Pr)(?![A-Za-z])|(?:[A-Za-z]|\\mathbb\{[EP]\})[(\[])"
)
_NOT_ONE_THING = re.compile(r"[<>!;]|(?<!\\),|\\(?:[lgn]eq?|text)(?![A-Za-z])|\b(?:and|or)\b")
_JOINS = re.compile(r"\b(?:and|or)\b|;")
_MOVES_ON = re.compile(
    r"[.!?]\s|\n|\b(?:but|so|then|thus|hence|therefore|which|wait|actually)\b", re.IGNORECASE
)
_MAX_JOINING_CHARACTERS = 60
_ANSWER_TAG = re.compile("<answer>", re.IGNORECASE)
_CLOSING_TAG = re.compile("</answer>", re.IGNORECASE)
# These may also hold working that the answer follows, so they count only at the very end.
_OTHER_TAGS = re.compile(r"<(final_answer|solution)>([^<]*+)</\1>\s*\Z", re.IGNORECASE)
_BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
_SPECIAL_TOKEN = re.compile(rf"<{_BAR}[\w▁]+{_BAR}>|</s>|<end_of_turn>")
_JSON_ANSWER = re.compile(
    r'"(?:final_)?answer"\s*:\s*(?P<value>"(?:[^"\\]|\\.)*+"|[-\d.e]++)\s*\}[\s`]*\Z', re.IGNORECASE
)
_LIST_OF_ONE = re.compile(r"""\s*\[\s*("[^"]*"|'[^']*')\s*\]\s*""")
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|hmm+|actually|oops|correction|re-?(?:compute|calculate))\b", re.IGNORECASE
)
_CORRECTION = re.compile(
    r"(?:^|[.!?]\s)\W*(?:(?:so|thus|therefore|actually|no|wait)\W+)+"
    r"(?P<statement>(?:it|the (?:correct |final )?(?:result|value|total))(?: is| should be|'s) .{1,80})\Z",
    re.IGNORECASE | re.MULTILINE,
)
_HASHES = re.compile(r"(?<!#)####[ \t]*([^\n#]+)\s*\Z")
_RETRACTION = re.compile(
    r"(?:^|(?<=[.!?] ))(?:(?:wait|no|hmm|oh|oops|actually|but|sorry)\W{1,3}){0,3}"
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
_CORRECTION_REACH = 200


def final_answer(reply: str) -> Value | None:
    """The answer in the last answer tags, or else the last one boxed, announced or plainly stated."""
    reply = _SPECIAL_TOKEN.sub(" ", reply)
    sections = [_CLOSING_TAG.split(section, maxsplit=1) for section in _ANSWER_TAG.split(reply)[1:]]
    if not sections:
        tagged = _OTHER_TAGS.search(reply)
        return _conclusion(tagged[2] if tagged else reply, marked=tagged is not None)
    inside, *after = sections[-1]
    if not after:
        return _boxed(inside)[0]
    earlier, *between = sections[-2] if len(sections) > 1 else [""]
    if between and _ONLY_SEPARATORS.fullmatch(between[0]) and earlier.strip() != inside.strip():
        return None
    return _conclusion(inside, marked=True)


def gold_answer(gold: str) -> Value | None:
    """The answer in a cell of the data: a whole solution, or the answer alone."""
    if listed := _LIST_OF_ONE.fullmatch(gold):
        gold = _unquoted(listed[1])
    gold = prose.unemphasised(gold.rpartition("</think>")[2])
    if gold.lower() in _PLACEHOLDERS:
        return None
    if _BOX.search(gold) and not _HASHES.search(gold):
        return _boxed(gold)[0]
    whole = read(gold)
    words = 0 if whole is None or "\\text" in gold else _longest_phrase(whole)
    if whole is not None and words <= (0 if re.search(r"\d", gold) else _MAX_BARE_GOLD_WORDS):
        return whole
    # A formula that cannot be read must not be searched for a part that can.
    if not re.search(r"[A-Za-z]{2}:?\s|####|<answer>", _without_latex(gold)):
        return None
    found = final_answer(gold)
    return None if found is None or _longest_phrase(found) > _MAX_BARE_GOLD_WORDS else found


def _unquoted(text: str) -> str:
    """A string as JSON or Python writes it. Other escapes are left alone, since `\\frac` is no form feed."""
    return text.strip("\"'").replace("\\\\", "\\")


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
    if field := _JSON_ANSWER.search(text):
        return _conclusion(_unquoted(field["value"]), marked=True)
    boxed, end = _boxed(text)
    for later in prose.announced(text[end:]):
        # Words after a box, as in "the answer is an integer", are a remark on it.
        if not end or (later is not None and not _longest_phrase(later)):
            return later
    if end:
        return _corrected(text[end:]) or boxed
    value = prose.whole(text) or prose.stated(text)
    # Between answer tags, as in a box, `3 + 4` is meant as the answer.
    return value or (read(prose.unemphasised(text)) if marked else None)


def _corrected(after_box: str) -> Value | None:
    """The value in a last sentence such as "So the result is 17", if second thoughts came after the box."""
    correction = _SECOND_THOUGHTS.search(after_box) and _CORRECTION.search(after_box[-_CORRECTION_REACH:])
    value = prose.stated(correction["statement"]) if correction else None
    return None if value is None or _longest_phrase(value) else value


def _boxed(text: str) -> tuple[Value | None, int]:
    """What the last box holds, and where it ends (0 with no box). Boxes side by side are one list."""
    boxes: list[tuple[int, int, str]] = []
    for box in _BOX.finditer(text):
        if boxes and box.start() < boxes[-1][1]:
            continue
        content, end = _box_content(text, box.end())
        if content is None:
            return None, len(text)
        if not _EMPTY_BOX.fullmatch(content):
            boxes.append((box.start(), end, prose.unemphasised(content)))
    if not boxes:
        return None, 0
    start, end, listed = boxes.pop()
    while boxes and _joins(text[boxes[-1][1] : start]):
        start, _, content = boxes.pop()
        listed = f"{content} or {listed}"
    if re.match(r"\s*\\text\w*\{\s*[A-Za-z]{2,}(?: [A-Za-z]|:)", listed) and read(listed) is None:
        return _conclusion(re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", listed) + ".", marked=False), end
    return read(listed) or _value_of_asked(listed), end


def _value_of_asked(text: str) -> Value | None:
    """What follows the equals sign of `P(X = 3) = 1/2`, or of a sum, an integral or a limit."""
    if not _ASKED_FOR.match(text):
        return None
    depth, outside = 0, ""
    for at, character in enumerate(text):
        if character == "=" and not depth:
            return None if _NOT_ONE_THING.search(outside) else read(text[at + 1 :])
        depth += (character in "([{") - (character in ")]}")
        outside += "" if depth else character
    return None


def _joins(between: str) -> bool:
    """Whether the text between two boxes makes them parts of one answer, or guesses."""
    if _ONLY_SEPARATORS.fullmatch(between):
        return True
    is_short = len(between) <= _MAX_JOINING_CHARACTERS
    return is_short and _JOINS.search(between) is not None and not _MOVES_ON.search(between)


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
