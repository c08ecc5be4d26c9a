"""Finds an answer that is given in a sentence: announced ("the answer is"), in bold, or plainly stated."""

import re
from dataclasses import dataclass

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.reading import read
from grpo_trainer.rewards.maths.values import Quantity, Relation, Unordered, Value, Words

_ANNOUNCEMENT = re.compile(
    r"\banswers?\**(?: to (?:the|this|your) \w+)?"
    r"(?:\s+(?:is|are|would be|will be|should be|must be)\b\**\s*:?|\s*[:=]|(?<=final answer)\**[ \t]*\n)"
    r"(?:\*\*(?=\s))?\s*",
    re.IGNORECASE,
)
# A dollar sign before a number is money, unless the text up to the next one is free of words.
_DELIMITED = (
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    r"|(?<!\\)\$(?:\\text\w*\{[^{}]*\}|\\[A-Za-z]+|\\.|(?! [a-z]{2,} )[^$\n\\])+?\$(?!\d)"
)
_OPERAND = (
    r"(?:\\[A-Za-z]+|\\[$%{}]|,\\!|[0-9]|(?<=[0-9])[a-z]{1,2}\b|[.,:](?=[0-9])|[$€£(){}\[\]^_|%°²³π√∞¼-¾]"
    r"|!(?=\s*[=/*])|\b(?:sqrt|pi)\b|(?<![A-Za-z'])[b-zB-HJ-Z](?![A-Za-z']))"
)
_OPERATOR = r"(?:[-+/=<>≤≥≈±·÷\N{MULTIPLICATION SIGN}\N{MINUS SIGN}]|(?<!\*)\*(?!\*))"
_BARE = rf"(?:{_OPERATOR}|{_OPERAND})(?:(?!(?<=[\d%]) \()[ ]?(?:{_OPERATOR}|{_OPERAND})|,(?= [^()]*\d[)\]]))*"
_SPAN = re.compile(rf"\*\*(?P<bold>[^\n*]+)\*\*|(?P<delimited>{_DELIMITED})|{_BARE}", re.DOTALL)
_SENTENCE_END = re.compile(rf"{_DELIMITED}|(?P<end>(?<!\\)[.!?]+\**(?=\s|$)|(?<![:\s])[ \t]*\n)", re.DOTALL)

_STATES = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?(?: us)?|makes?|yields|obtain)|[:=])"
    r"(?:\s+(?:exactly|simply|just|indeed|therefore|thus|then|about|approximately))?[\s:]*$",
    re.IGNORECASE,
)
_ALSO = re.compile(r"(?:\s*[A-Za-z]+\b)??\s*(?:[,;]|,?\s*\b(?:and|or)\b)\s*", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:maybe|perhaps|possibly|might|could|either|suppose|assume|try)\b|\?", re.IGNORECASE)
_DENIAL = re.compile(
    r"(?:n't|\b(?:not|cannot|never|than|least|most|negative|minus|between|if))(?: be| equal(?: to)?)?\s*$",
    re.IGNORECASE,
)
_COUNTS_TIMES = re.compile(r"times(?:[.,!]|$| (?:a|per|in|to|each|before)\b)")
_CALCULATION = re.compile(
    r"[\s$*()]*-?[\d.]+(?:[\s()]*(?:[-+*x\N{MULTIPLICATION SIGN}÷]|\\times|\\cdot)[\s(]*[\d.]+)+[\s$*().]*"
)


@dataclass(frozen=True)
class _Span:
    """Maths, or bold text, in a sentence."""

    text: str
    start: int
    end: int
    bold: bool


def whole(text: str) -> Value | None:
    """The value of a text that is an answer and nothing else."""
    text = unemphasised(text)
    value = None if is_calculation(text) else _result(text)
    parts = value.items if isinstance(value, Unordered) else (value,)
    firsts = [part.sides[0] if isinstance(part, Relation) else part for part in parts]
    if any(isinstance(first, Words) for first in firsts):
        is_phrase = all(isinstance(first, Words) and first.text.count(" ") < 3 for first in firsts)
        return value if is_phrase and not _spans(re.sub(r"\\text\w*\{[^{}]*\}", "", text)) else None
    is_working = len(parts) > 1 and any(_starts_from_numbers(part) for part in parts)
    return None if is_working or "\n" in text.strip("$\\[]\n") else value


def unemphasised(text: str) -> str:
    return re.sub(r"^(\*\*|__|\*|`)(.+)\1(\.?)$", r"\2\3", text.strip(), flags=re.DOTALL)


def is_calculation(text: str) -> bool:
    """Whether it is a sum still to be done, like `3 + 4`: the question again, and not its answer."""
    return _CALCULATION.fullmatch(text) is not None


def announces(text: str) -> bool:
    return _ANNOUNCEMENT.search(text) is not None


def announced(text: str) -> Value | None:
    """What follows the last "the answer is" or "Answer:"."""
    found = list(_ANNOUNCEMENT.finditer(text))
    if not found:
        return None
    rest = text[found[-1].end() :]
    sentence = next(iter(_sentences(rest)), "")
    if sentence.count("**") % 2:
        sentence = sentence.replace("**", "")
    spans = _spans(sentence)
    value = whole(sentence.rstrip("!"))
    if not spans and (value is None or (isinstance(value, Words) and " " in value.text)):
        # "The answer is as follows." leaves it to what follows.
        return stated(rest) or value
    if value is not None:
        return value
    if spans and not sentence[: spans[0].start].strip():
        return _value_from(sentence, spans, 0)
    return _statement(sentence, spans)


def stated(text: str) -> Value | None:
    """What the last sentence with maths in it states. One that was cut short is passed over."""
    sentences = _sentences(text)
    for index in reversed(range(len(sentences))):
        sentence = sentences[index]
        spans = _spans(sentence)
        if not spans:
            continue
        if index and _is_bare(sentence) and _is_bare(sentences[index - 1]):
            return None
        value = _statement(sentence, spans)
        is_cut_short = index == len(sentences) - 1 and not re.search(r"[.!?]\**$", sentence)
        if value is not None or not is_cut_short or _DOUBT.search(sentence) or " or " in sentence:
            return value
    return None


def _is_bare(sentence: str) -> bool:
    """A number on its own. Several in a row are guesses."""
    return re.fullmatch(r"[-*\s$]*[\d./]+[\s$.,]*", sentence) is not None


def _sentences(text: str) -> list[str]:
    ends = [found.end() for found in _SENTENCE_END.finditer(text) if found["end"]]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def _spans(sentence: str) -> list[_Span]:
    spans = []
    for found in _SPAN.finditer(sentence):
        bold = found["bold"]
        is_heading = bold and (bold.endswith(":") or sentence.startswith(":", found.end()))
        if bold and not is_heading and read(bold) is None:
            offset = found.start("bold")
            spans += [_Span(s.text, s.start + offset, s.end + offset, True) for s in _spans(bold)]
        elif not is_heading and (bold or found["delimited"] or re.search(r"[\dπ∞¼-¾]|\\\w", found[0])):
            spans.append(_Span(bold or found[0], found.start(), found.end(), bool(bold)))
    return spans


def _statement(sentence: str, spans: list[_Span]) -> Value | None:
    if not spans or _DOUBT.search(sentence):
        return None
    before = [sentence[: span.start] for span in spans]
    numbers = [index for index, span in enumerate(spans) if not isinstance(read(span.text), Words)]
    bold = [index for index, span in enumerate(spans) if span.bold and (index in numbers or not numbers)]
    stating = [index for index, span in enumerate(spans) if "=" in span.text or _STATES.search(before[index])]
    leads = re.match(r"\s+is the\b", sentence[spans[0].end :])
    is_alone = len(spans) == 1 and (sentence.endswith((".", "!")) or not before[0].strip())
    if bold or stating:
        chosen = (bold or stating)[-1]
    elif leads or is_alone:
        chosen = 0
    else:
        return None
    while chosen and _are_listed(sentence, spans[chosen - 1], spans[chosen]):
        chosen -= 1
    return None if _DENIAL.search(before[chosen]) else _value_from(sentence, spans, chosen)


def _are_listed(sentence: str, one: _Span, following: _Span) -> bool:
    between = sentence[one.end : following.start]
    # In "x = 3 and x + 1 = 4" the second is a next step, where in "x = 3 or x = 4" it is a second value.
    is_step = "=" in following.text and not re.match(r"\W*[A-Za-z](?:_\{?\w\}?)?\s*=", following.text)
    return _ALSO.fullmatch(between) is not None and (not is_step or "or" in between.split())


def _value_from(sentence: str, spans: list[_Span], first: int) -> Value | None:
    """The value of this span and of those listed with it, unless the rest of the sentence changes it."""
    last = first
    while last + 1 < len(spans) and _are_listed(sentence, spans[last], spans[last + 1]):
        last += 1
    rest = sentence[spans[last].end :].lstrip("* ")
    word = re.match(r"[A-Za-z]*", rest)
    following = word[0].lower() if word else ""
    is_qualified = following in vocabulary.QUALIFIERS and not _COUNTS_TIMES.match(rest)
    is_denied = re.match(r"(?:is|was|would be) (?:not|wrong|incorrect)|and an? (?:half|third|quarter)", rest)
    offers_more = last + 1 < len(spans) and (re.search(r"\bor\b", rest) or _DOUBT.search(rest))
    if is_qualified or is_denied or offers_more or is_calculation(spans[last].text):
        return None
    listed = " or ".join(span.text for span in spans[first : last + 1])
    if following in vocabulary.SCALES or (vocabulary.unit(following) and following != "in"):
        listed += rf"\text{{ {following}}}"
    value = _result(listed)
    if value is None and first == last and "=" in listed:
        # The working may be in a notation that we do not know, such as `3 x 4 = 12`.
        return whole(listed.rpartition("=")[2])
    return value


def _starts_from_numbers(value: Value | None) -> bool:
    """Whether it is a calculation with its result, like `3 + 4 = 7`."""
    if not isinstance(value, Relation) or set(value.operators) != {"="}:
        return False
    return all(isinstance(side, Quantity) and not side.expr.free_symbols for side in value.sides)


def _result(text: str) -> Value | None:
    """The value of the text. Of a calculation, only what it arrives at counts, be the steps right or not."""
    value = read(text)
    if not _starts_from_numbers(value):
        return value
    result = text.rpartition("=")[2]
    return None if is_calculation(result) else read(result)
