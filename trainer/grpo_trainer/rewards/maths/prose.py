"""Finds an answer that is given in a sentence: announced ("the answer is"), in bold, or plainly stated."""

import re
from collections.abc import Iterator

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.boxes import unemphasised
from grpo_trainer.rewards.maths.reading import read, read_in_full
from grpo_trainer.rewards.maths.spans import Span, sentences_of, spans_of
from grpo_trainer.rewards.maths.values import Quantity, Relation, Unordered, Value, Words

# A final answer is near the end of the text, or near its announcement. This bounds the search.
_REACH = 2000
_CLAUSE = 200
_ANNOUNCEMENTS = 8
_SENTENCES_AFTER_BOLD = 2

_ANNOUNCEMENT = re.compile(
    r"(?:\banswers?\**(?: to (?:the|this|your) \w+)?"
    r"(?:\s+(?:is|are|would be|will be|should be|must be)\b\**\s*:?|\s*[:=]|(?<=final answer)\**[ \t]*\n)"
    r"|\b(?:correct|best|right) (?:option|choice)(?: is\b\s*:?|:)"
    r"|答案[是为:\N{FULLWIDTH COLON}]+)(?:\*\*(?=\s))?\s*",
    re.IGNORECASE,
)
_NOT_THE_FINAL_ANSWER = re.compile(
    r"\b(?:if|whether|check|checking|verify|verifying|wrong|incorrect)(?: the| this| our| my| that the)? \Z",
    re.IGNORECASE,
)
_SUPPOSES = re.compile(r"\b(?:if|otherwise|without)\b[^.!?\n]*\Z", re.IGNORECASE)
_REMARKS = re.compile(r"(?:indeed |also )?(?:correct|right|unique|valid|consistent|reasonable|confirmed)\b")
_STATES = re.compile(
    r"(?:\b(?:is|are|was|were|be|equals?|equal to|gets?|gives?(?: us)?|makes?|yields|obtain|it.s"
    r"|has|have|converges to)|[:=])"
    r"(?: (?:exactly|simply|just|indeed|therefore|thus|then|about|approximately))?[\s:]*\Z",
    re.IGNORECASE,
)
_ALSO = re.compile(r"\s*|(?:\s*[A-Za-z]+\b)??\s*(?:[,;]|,?\s*\b(?:and|or)\b)\s*", re.IGNORECASE)
_DOUBT = re.compile(r"\b(?:maybe|perhaps|possibly|might|could|either|suppose|assume|try)\b|\?", re.IGNORECASE)
_CHANGED_BY_WHAT_PRECEDES = re.compile(
    r"(?:(?:n't|\b(?:not|cannot|never))(?: \w+| equal to)?|[-+/^]"
    r"|\b(?:than|least|most|negative|minus|between|if|twice|(?:root|half|square|cube|log|third) of))\s*\Z",
    re.IGNORECASE,
)
_CHANGED_BY_WHAT_FOLLOWS = re.compile(
    r"(?:is|was|would be) (?:not|wrong|incorrect)|and an? (?:half|third|quarter)|[-+/^]\s*\d"
    r"|(?:out of|to|remainder|hours?|minutes?|feet|foot) \$?\d"
)
_COUNTS_TIMES = re.compile(r"times(?:[.,!]|$| (?:a|per|in|to|each|before)\b)")
_POWER = r"(?:\^\{?-?\d\}?|⁻?[¹²³⁴])?"
_UNIT = re.compile(rf"[A-Za-z]+{_POWER}(?:(?:[/·]| per )[A-Za-z]+{_POWER})*(?: squared| cubed)?")
_WORKING = re.compile(
    r"\b(?:so|thus|therefore|hence|since|because|we|let|finally|gives|yields|answer)\b"
    # A calculation with numbers, which may have words after them: `3 bags * 4 pears = 12`.
    r"|\d(?:[\s%)/]|[a-z]{2,}+){0,12}[-+*/x(÷\N{MULTIPLICATION SIGN}\N{MINUS SIGN}\N{EN DASH}]"
    r"[\s$(]*+[\d.](?:[-+*/\s\d%$(),.]|[a-z]{2,}+){0,40}=",
    re.IGNORECASE,
)
# The number is then an exception or a reason, and the words before it are the answer.
_GIVES_NO_VALUE = re.compile(
    r"\b(?:except|excluding|unless|no solutions?)\b|\A[^\d$]+\b(?:since|because)\b", re.IGNORECASE
)
_OPTION_WITH_REASON = re.compile(
    r"(?:[Oo]ption |[Cc]hoice )?\**\(?([A-Z])\)?\**"
    r"(?:,? (?:since|because|as|which|given)\b| [-\N{EN DASH}\N{EM DASH}] [A-Za-z]{3}| \([a-z]{3})"
    r"(?!.*\bor \(?[A-Z]\b)"
)
_CALCULATION = re.compile(
    r"[\s$*()]*+-?[\d.]++(?:[\s()]*+(?:[-+*x\N{MULTIPLICATION SIGN}÷]|\\times|\\cdot)[\s(]*+[\d.]++)+"
    r"[\s$*().]*"
)


def whole(text: str) -> Value | None:
    """The value of a text that is an answer and nothing else."""
    text = unemphasised(text)
    value = _result(text)
    # Standing alone, a chain is the answer with all its links, as it is in a box.
    if "=" in text and not _CALCULATION.fullmatch(text.rpartition("=")[2]):
        chain = read_in_full(text)
        value = chain if isinstance(chain, Relation) else value
    parts = value.items if isinstance(value, Unordered) else (value,)
    firsts = [part.sides[0] if isinstance(part, Relation) else part for part in parts]
    if any(isinstance(first, Words) for first in firsts):
        is_phrase = all(isinstance(first, Words) and first.text.count(" ") < 3 for first in firsts)
        return value if is_phrase and not spans_of(re.sub(r"\\text\w*\{[^{}]*\}", "", text)) else None
    is_working = len(parts) > 1 and any(map(_is_worked_sum, parts))
    return None if is_working or "\n" in text.strip("$\\[]\n") else value


def _announcements(text: str) -> Iterator[tuple[str, list[str]]]:
    """What follows each "the answer is" or "Answer:", whole and in sentences, the last first."""
    for found in reversed(list(_ANNOUNCEMENT.finditer(text))[-_ANNOUNCEMENTS:]):
        rest = text[found.end() : found.end() + _REACH]
        sentences = sentences_of(rest)
        is_aside = _NOT_THE_FINAL_ANSWER.search(text, max(0, found.start() - 30), found.start())
        is_supposed = "would" in found[0] and _SUPPOSES.search(text[: found.start()][-_CLAUSE:])
        if sentences and not (is_aside or is_supposed or _REMARKS.match(rest)):
            yield rest, sentences


def closing_texts(text: str) -> list[str]:
    """The text of the last announced answer, or else of the one formula that the last sentence states."""
    for rest, sentences in _announcements(text):
        return [rest] if _are_guesses(sentences[:2]) else [rest, sentences[0]]
    for sentence in sentences_of(text[-_REACH:])[-1:]:
        spans = spans_of(sentence)
        if len(spans) != 1 or _DOUBT.search(sentence) or sentence[spans[0].end :].strip(" ."):
            continue
        before = sentence[: spans[0].start]
        if before and _is_stating(sentence, spans[0]) and not _CHANGED_BY_WHAT_PRECEDES.search(before):
            return [spans[0].text]
    return []


def has_one_conclusion(text: str) -> bool:
    """Whether the text gives one answer or works towards one. "It is 5 at x = 2" has two parts instead."""
    sentences = [(sentence, spans) for sentence in sentences_of(text) if (spans := spans_of(sentence))]
    if len(sentences) != 1:
        return not sentences or _WORKING.search(text) is not None
    sentence, spans = sentences[0]
    if _GIVES_NO_VALUE.search(sentence):
        return False
    first = len(spans) - 1
    while first and _are_listed(sentence, spans[first - 1], spans[first]):
        first -= 1
    if first == 0:
        return True
    between = sentence[spans[first - 1].end : spans[first].start]
    is_condition = re.search(r"\b(?:at|when|if|for|where|with)\b", between)
    return _WORKING.search(sentence) is not None and _is_stating(sentence, spans[first]) and not is_condition


def announced(text: str) -> Iterator[Value | None]:
    """The value that each "the answer is" or "Answer:" gives, the last first. None if it is not one."""
    for rest, sentences in _announcements(text):
        sentence = sentences[0].replace("**", "") if sentences[0].count("**") % 2 else sentences[0]
        spans = spans_of(sentence)
        value = whole(sentence.rstrip("!。"))
        if _are_guesses(sentences[:2]):
            yield None
        elif (option := _OPTION_WITH_REASON.match(sentence)) and not _DOUBT.search(sentence):
            yield read(option[1])
        elif not spans and (value is None or (isinstance(value, Words) and " " in value.text)):
            # "The answer is as follows." leaves it to what follows.
            if value := stated(rest) or value:
                yield value
        elif value is not None:
            yield value
        elif sentence[: spans[0].start].strip():
            yield _statement(sentence, spans)
        else:
            yield _value_from(sentence, spans, 0)


def stated(text: str) -> Value | None:
    """What the last sentence with maths in it states. One that was cut short is passed over."""
    sentences = sentences_of(text[-_REACH:])
    if len(text) > _REACH:
        sentences = sentences[1:]  # the first may have lost its start
    found = [(sentence, spans) for sentence in sentences if (spans := spans_of(sentence))]
    if not found or _are_guesses([sentence for sentence, _ in found[-2:]]):
        return None
    last, spans = found[-1]
    if not any(span.bold or _is_stating(last, span) for span in spans):
        # A number in passing does not replace one that was just given in bold.
        for sentence, earlier in reversed(found[-1 - _SENTENCES_AFTER_BOLD : -1]):
            if any(span.bold and re.search(r"\d", span.text) for span in earlier):
                return _statement(sentence, earlier)
    value = _statement(last, spans)
    is_cut_short = last is sentences[-1] and not re.search(r"[.!?]\**$", last)
    if value is None and is_cut_short and len(found) > 1 and not _DOUBT.search(last) and " or " not in last:
        return _statement(*found[-2])
    return value


def _are_guesses(sentences: list[str]) -> bool:
    """Different numbers, each on its own."""
    return len(set(sentences)) > 1 and all(
        re.fullmatch(r"[-*\s$]*[\d./]+[\s$.,]*", line) for line in sentences
    )


def _is_stating(sentence: str, span: Span) -> bool:
    return "=" in span.text or _STATES.search(sentence, max(0, span.start - 40), span.start) is not None


def _statement(sentence: str, spans: list[Span]) -> Value | None:
    """The value that the sentence puts in bold, or else the last that it says something is."""
    if _DOUBT.search(sentence):
        return None
    bold = [span for span in spans if span.bold]
    numbers = [span for span in bold if not isinstance(read(span.text), Words)]
    # A bold word is emphasis, unless the sentence has nothing else to offer.
    bold = numbers if numbers or bold != spans else bold
    marked = bold or [span for span in spans if _is_stating(sentence, span)]
    leads = re.match(r"\s+is the\b", sentence[spans[0].end :])
    is_alone = len(spans) == 1 and (sentence.endswith((".", "!")) or not sentence[: spans[0].start].strip())
    if not (marked or leads or is_alone):
        return None
    first = spans.index(marked[-1]) if marked else 0
    while first and _are_listed(sentence, spans[first - 1], spans[first]):
        first -= 1
    is_changed = _CHANGED_BY_WHAT_PRECEDES.search(sentence[: spans[first].start].removeprefix("- "))
    return None if is_changed else _value_from(sentence, spans, first)


def _are_listed(sentence: str, one: Span, following: Span) -> bool:
    between = sentence[one.end : following.start]
    # In "x = 3 and x + 1 = 4" the second is a next step, where in "x = 3 or x = 4" it is a second value.
    is_step = "=" in following.text and not re.match(r"\W*[A-Za-z](?:_\{?\w\}?)?\s*=", following.text)
    is_remark = not between.strip() and following.text.startswith("(")
    return bool(_ALSO.fullmatch(between)) and not is_remark and (not is_step or "or" in between.split())


def _value_from(sentence: str, spans: list[Span], first: int) -> Value | None:
    """The value of this span and of those listed with it, unless the rest of the sentence changes it."""
    last = first
    while last + 1 < len(spans) and _are_listed(sentence, spans[last], spans[last + 1]):
        last += 1
    rest = sentence[spans[last].end :].lstrip("* ")
    following = re.split("[^a-z]", rest.lower(), maxsplit=1)[0]
    is_qualified = following in vocabulary.QUALIFIERS and not _COUNTS_TIMES.match(rest)
    offers_more = last + 1 < len(spans) and (re.search(r"\bor\b", rest) or _DOUBT.search(rest))
    if is_qualified or offers_more or _CHANGED_BY_WHAT_FOLLOWS.match(rest):
        return None
    listed = " or ".join(span.text for span in spans[first : last + 1])
    if _CALCULATION.fullmatch(listed):
        return None
    unit = _UNIT.match(rest)
    if unit and (following in vocabulary.SCALES or (vocabulary.unit(following) and following != "in")):
        listed += rf"\text{{ {unit[0]}}}"
    value = _result(listed)
    if value is None and first == last and "=" in listed:
        # The working may be in a notation that we do not know, such as `3 x 4 = 12`.
        return whole(listed.rpartition("=")[2])
    return value


def _is_worked_sum(value: Value | None) -> bool:
    """Whether it is a calculation with its result, like `3 + 4 = 7`."""
    if not isinstance(value, Relation) or set(value.operators) != {"="}:
        return False
    return all(isinstance(side, Quantity) and not side.expr.free_symbols for side in value.sides)


def _result(text: str) -> Value | None:
    """The value of maths in prose. A sum counts only by its result: `3 + 4` alone is the question again."""
    # In a sentence, "5 m" is metres. In a box it may be a product.
    value = read(re.sub(r"^([\d.,]+) ([mgsL])\.?$", r"\1\\text{ \2}", text))
    if _is_worked_sum(value):
        text = text.rpartition("=")[2]
        value = read(text)
    return None if _CALCULATION.fullmatch(text) else value
