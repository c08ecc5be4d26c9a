"""Finds the one answer that a text ends on. Which one that is never depends on the gold answer."""

import re

from grpo_trainer.rewards.maths import prose
from grpo_trainer.rewards.maths.boxes import HASHES, ONLY_SEPARATORS, Box, last_box, unemphasised
from grpo_trainer.rewards.maths.golds import other_meanings, short_answer, unquoted
from grpo_trainer.rewards.maths.reading import MAX_CHARACTERS, read, read_in_full
from grpo_trainer.rewards.maths.spelling import Spelling, spelling
from grpo_trainer.rewards.maths.values import Phrase, Relation, Unordered, Value, Words

_SENTENCE_IN_TEXT = re.compile(r"\s*\\text\w*\{\s*[A-Za-z]{2,}(?: [A-Za-z]|:)")
_ANSWER_TAG = re.compile("<answer>", re.IGNORECASE)
_CLOSING_TAG = re.compile("</answer>", re.IGNORECASE)
# These may also hold working that the answer follows, so they count only at the very end.
_OTHER_TAGS = re.compile(r"<(final_answer|solution)>([^<]*+)</\1>\s*\Z", re.IGNORECASE)
_BAR = "[|\N{FULLWIDTH VERTICAL LINE}]"
_SPECIAL_TOKEN = re.compile(rf"<{_BAR}[\w▁]+{_BAR}>|</s>|<end_of_turn>")
_JSON_ANSWER = re.compile(
    r'"(?:final_)?answer"\s*:\s*(?P<value>"(?:[^"\\]|\\.)*+"|[-\d.e]++)\s*\}[\s`]*\Z', re.IGNORECASE
)
_SECOND_THOUGHTS = re.compile(
    r"\b(?:wait|hmm+|actually|oops|correction|re-?(?:compute|calculate))\b", re.IGNORECASE
)
_CORRECTION = re.compile(
    r"(?:^|[.!?]\s)\W*(?:(?:so|thus|therefore|actually|no|wait)\W+)+"
    r"(?P<statement>(?:it|the (?:correct |final )?(?:result|value|total))(?: is| should be|'s) .{1,80})\Z",
    re.IGNORECASE | re.MULTILINE,
)
_RETRACTION = re.compile(
    r"(?:^|(?<=[.!?] ))(?:(?:wait|no|hmm|oh|oops|actually|but|sorry)\W{1,3}){0,3}"
    r"(?:(?:that|this)(?:.s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|I made (?:a mistake|an error)|I was wrong|scratch that)",
    re.IGNORECASE | re.MULTILINE,
)
_MAX_BARE_GOLD_WORDS = 2
_CORRECTION_REACH = 200


def final_answer(reply: str) -> Value | None:
    """The answer in the last answer tags, or else the last one boxed, announced or plainly stated."""
    text, marked = _final_section(reply)
    return _conclusion(text, marked=marked)


def final_spellings(reply: str) -> set[Spelling]:
    """How the final answer is written, for each place where it may end. The answer itself is not read."""
    text, _ = _final_section(reply)
    # A long reply that is the gold's own text has the gold's box too.
    is_long_and_boxed = len(text) > MAX_CHARACTERS and last_box(text) is not None
    return _spellings(_final_texts(text) if is_long_and_boxed else [text, *_final_texts(text)])


def gold_spellings(gold: str) -> set[Spelling]:
    """How the gold is written, and how the answer is that it marks as its own."""
    short = short_answer(gold)
    is_announced = re.search(r"\banswer\b", short, re.IGNORECASE) is not None
    announced = _final_texts(_final_section(short)[0])[:1] if is_announced else []
    return _spellings([gold, short, *announced])


def gold_values(gold: str) -> list[Value]:
    """The values that are right for a gold: one for each way in which it can be meant."""
    gold = short_answer(gold)
    values = [*_as_written(gold), *map(read, other_meanings(gold))]
    return [value for value in values if value is not None]


def _as_written(gold: str) -> list[Value | None]:
    """What the gold says as a whole, with what it concludes if it is prose."""
    whole = read_in_full(gold)
    if whole is not None and not isinstance(whole, Phrase):
        words = 0 if "\\text" in gold else _longest_phrase(whole)
        if words <= (0 if re.search(r"\d", gold) else _MAX_BARE_GOLD_WORDS):
            return [whole]
    text = _as_sentence(gold) if _SENTENCE_IN_TEXT.match(gold) else gold
    # A formula that cannot be read must not be searched for a part that can.
    is_prose = re.search(r"[A-Za-z]{2}:?\s", _without_latex(text)) and prose.has_one_conclusion(text)
    found = final_answer(text) if is_prose or _ANSWER_TAG.search(text) else None
    if found is None or _longest_phrase(found) > _MAX_BARE_GOLD_WORDS:
        return [whole]
    return [Phrase(whole.parts, found)] if isinstance(whole, Phrase) else [whole, found]


def _spellings(texts: list[str]) -> set[Spelling]:
    # `120,240` may be one number or two.
    variants = {variant for text in texts for variant in (text, re.sub(r"(?<=\d),(?=\d)", ", ", text))}
    return {spelling(unemphasised(text)) for text in variants} - {()}


def _final_section(reply: str) -> tuple[str, bool]:
    """The part of the reply that holds its answer, and whether tags mark it as that."""
    reply = _SPECIAL_TOKEN.sub(" ", reply)
    sections = [_CLOSING_TAG.split(section, maxsplit=1) for section in _ANSWER_TAG.split(reply)[1:]]
    if not sections:
        tagged = _OTHER_TAGS.search(reply)
        return (tagged[2], True) if tagged else (reply, False)
    inside, *after = sections[-1]
    if not after:
        box = last_box(inside)
        return inside[: box.end] if box else "", False
    earlier, *between = sections[-2] if len(sections) > 1 else [""]
    if between and ONLY_SEPARATORS.fullmatch(between[0]) and earlier.strip() != inside.strip():
        return "", False
    return inside, True


def _final_texts(text: str) -> list[str]:
    text = _RETRACTION.split(text)[-1].strip()
    if field := _JSON_ANSWER.search(text):
        return [unquoted(field["value"])]
    box, hashes = last_box(text), HASHES.search(text)
    if hashes and (box is None or (hashes.start() >= box.end and _after_hashes(text))):
        return [hashes[1]]
    if box is None:
        return prose.closing_texts(text)
    if _replacement(text[box.end :]):
        return prose.closing_texts(text[box.end :])
    # Braces that do not match stay in a spelling, so the second is right only for a gold that has them too.
    return [box.content or "", box.to_last_brace]


def _as_sentence(text: str) -> str:
    return re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", text) + "."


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
    if value := _after_hashes(text):
        return value
    if field := _JSON_ANSWER.search(text):
        return _conclusion(unquoted(field["value"]), marked=True)
    if box := last_box(text):
        return _replacement(text[box.end :]) or _value_in(box)
    for announced in prose.announced(text):
        return announced
    value = prose.whole(text) or prose.stated(text)
    # Between answer tags, as in a box, `3 + 4` is meant as the answer.
    return value or (read_in_full(unemphasised(text)) if marked else None)


def _after_hashes(text: str) -> Value | None:
    hashes = HASHES.search(text)
    value = read(hashes[1]) if hashes else None
    return None if value is None or _longest_phrase(value) else value


def _replacement(after_box: str) -> Value | None:
    """The answer that is given in place of the boxed one, if there is any."""
    for later in prose.announced(after_box):
        # Words after a box, as in "the answer is an integer", are a remark on it.
        if later is not None and not _longest_phrase(later):
            return later
    return _corrected(after_box)


def _corrected(after_box: str) -> Value | None:
    """The value in a last sentence such as "So the result is 17", if second thoughts came after the box."""
    if not _SECOND_THOUGHTS.search(after_box):
        return None
    correction = _CORRECTION.search(after_box[-_CORRECTION_REACH:])
    value = prose.stated(correction["statement"]) if correction else None
    return None if value is None or _longest_phrase(value) else value


def _value_in(box: Box) -> Value | None:
    if box.content is None:
        return None
    value = read_in_full(box.content)
    if isinstance(value, Phrase) and _SENTENCE_IN_TEXT.match(box.content):
        return Phrase(value.parts, _conclusion(_as_sentence(box.content), marked=False))
    return value
