"""Splits prose into sentences, and finds the maths in a sentence."""

import re
from dataclasses import dataclass

from grpo_trainer.rewards.maths.reading import read

# A dollar sign is money, unless the text up to the next one is free of words.
_DELIMITED = (
    r"\$\$.+?\$\$|\\\[.+?\\\]|\\\(.+?\\\)"
    r"|(?<!\\)\$(?:\\text\w*\{[^{}]*\}|\\[A-Za-z]+|\\.|(?! [a-z]{2,} )[^$\n\\])++\$(?!\d)"
)
_OPERAND = (
    r"\\[A-Za-z]+|\\[$%{}]|,\\!|[0-9]|(?<=[0-9])[a-z]{1,2}\b|[.,:](?=[0-9])|[$€£(){}\[\]^_|%°²³π√∞¼-¾]"
    r"|!(?=\s*[=/*])|\b(?:sqrt|pi|sin|cos|tan|log|ln|exp)\b"
    r"|(?<![A-Za-z'\N{RIGHT SINGLE QUOTATION MARK}])[b-zB-HJ-Z](?![A-Za-z'])"
)
_OPERATOR = r"[-+/=<>≤≥≈±·÷\N{MULTIPLICATION SIGN}\N{MINUS SIGN}]|(?<!\*)\*(?!\*)"
_PIECE = f"(?:{_OPERATOR}|{_OPERAND})"
# Brackets after a number and a blank hold a remark. A comma and a blank end the maths, but in a point.
_BARE = rf"{_PIECE}(?:(?!(?<=[\d%]) \() ?{_PIECE}|,(?= [^()]*\d[)\]]))*"
_SPAN = re.compile(rf"\*\*(?P<bold>[^\n*]+)\*\*|(?P<delimited>{_DELIMITED})|{_BARE}", re.DOTALL)
_SENTENCE_END = re.compile(
    rf"{_DELIMITED}|(?P<end>(?<!\\)[.!?]++\**(?=\s|$)|。|(?<![:\s])[ \t]*\n)", re.DOTALL
)
_POWER_OF_UNIT = re.compile(r"(?<=[A-Za-z])(?:/[a-z])?\^\{?-?\d\}?")
_NUMBERING = re.compile(r"(?:\A1|(?<=\n)\d+)[.)] +(?=\S)|\bStep \d+\.?")


@dataclass(frozen=True)
class Span:
    """Maths, or bold text, in a sentence."""

    text: str
    start: int
    end: int
    bold: bool


def sentences_of(text: str) -> list[str]:
    """The sentences and lines, without the numbers of steps and list items."""
    text = _NUMBERING.sub("", text)
    ends = [found.end() for found in _SENTENCE_END.finditer(text) if found["end"]]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def spans_of(sentence: str) -> list[Span]:
    spans = []
    for found in _SPAN.finditer(sentence):
        bold = found["bold"]
        if not bold:
            is_power_of_unit = _POWER_OF_UNIT.fullmatch(sentence, found.start(), found.end())
            if not is_power_of_unit and (found["delimited"] or re.search(r"[\dπ∞¼-¾]|\\\w", found[0])):
                spans.append(Span(found[0], found.start(), found.end(), bold=False))
        elif bold.endswith(":") or sentence.startswith(":", found.end()):
            continue  # A heading.
        elif read(bold) is None:
            at = found.start("bold")
            spans += [
                Span(inner.text, at + inner.start, at + inner.end, bold=True) for inner in spans_of(bold)
            ]
        else:
            spans.append(Span(bold, found.start(), found.end(), bold=True))
    return spans
