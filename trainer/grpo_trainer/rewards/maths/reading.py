"""Reads the text of an answer into a value. All of the text is read, or none of it."""

import re
import string
from collections.abc import Iterator, Sequence

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.shapes import CLOSING, OPENING, RELATIONS, SEPARATORS, AnswerParser
from grpo_trainer.rewards.maths.tokens import Token, tokenize
from grpo_trainer.rewards.maths.values import (
    Choice,
    Congruence,
    Phrase,
    Quantity,
    Relation,
    Unordered,
    UnreadableError,
    Value,
    Verbatim,
    Words,
)

MAX_CHARACTERS = 4000
_MODULUS = re.compile(r" (?:\( mod (\d+) \)|mod \{ (\d+) \}|mod (\d+))(?= (?:,|;|and|or) |$)")
_OPTION = re.compile(r"(?:(?:[Oo]ption|[Cc]hoice) )?(?:\( )?([A-J]|(?<=\( )[a-j]|(?<=[ne] )[K-Z])(?: \))?")
_LABELLED_OPTION = re.compile(
    r"(?:(?:[Oo]ption|[Cc]hoice) )?(?:\( ([A-Z]) \)(?: [.:])?|([A-Z]) (?:[).]|:(?! [A-Za-z](?:$| [:=])))) "
)
_ANOTHER_OPTION = re.compile(
    r"^(?:and|or|[,;/])(?: |$)|(?:^|[,;\d] |and |or )(?:\( [A-J] \)|[A-J] [).:] )|or [A-J]$"
    r"|^(?:is|was) (?:not|wrong|incorrect)\b"
)
_PART_LABELS = re.compile(r"\( a \) .+ \( b \) |a \) .+ b \) ")
# Notation for what was asked, which need not be understood for the value after it to be.
_ASKED_FOR = re.compile(
    r"\\(?:sum|prod|i*int|oint|lim|max|min|sup|inf|det|dim|deg|Pr|Var|Cov|Re|Im|rank|tr|nabla|langle) "
    r"|(?:[A-Za-z]|\\mathbb \{ [EP] \}|\\mathcal \{ [A-Z] \}(?: \^ \{ - 1 \})?) (?:[(\[]|\\\{) "
)
_COMBINED_FUNCTIONS = re.compile(r"\( (?:\\frac \{ [fgh] \} \{ [fgh] \}|[fgh](?: (?:\S+ )?[fgh])+) \) \( ")
_PUNCTUATION = (",", ";", ".", "&")
_CONNECTIVES = ("and", "or", ":", "\\\\", r"\Rightarrow", r"\Leftrightarrow", r"\forall")


def read(text: str) -> Value | None:
    """The value of the text, or None if any part of it is not understood."""
    return _try_to_read(tokenize(text)) if len(text) <= MAX_CHARACTERS else None


def read_in_full(text: str) -> Value | None:
    """The value of a text that is known to be an answer. What is not understood is kept as it is written."""
    tokens = tokenize(text) if len(text) <= MAX_CHARACTERS else []
    return _read_in_full(tokens) if tokens else None


def _read_in_full(tokens: list[Token]) -> Value:
    if _PART_LABELS.match(_spelled(tokens)):
        return _phrase(_with_labels_as_words(tokens))
    return _try_to_read(tokens) or _asked_and_value(tokens) or _phrase(tokens)


def _with_labels_as_words(tokens: list[Token]) -> list[Token]:
    """Takes the brackets off the labels of `(a) 12 (b) 30`, so that each part is read by itself."""
    result: list[Token] = []
    labels = list(string.ascii_lowercase)
    for token in tokens:
        if token.text == ")" and result and [result[-1].text] == labels[:1]:
            is_opened = len(result) > 1 and result[-2].text == "("
            result[-2 if is_opened else -1 :] = [Token("word", labels.pop(0))]
        else:
            result.append(token)
    return result


def _try_to_read(tokens: list[Token]) -> Value | None:
    try:
        return _read_tokens(tokens)
    # Sympy refuses nonsense, such as a number added to a matrix, with errors of many types.
    except Exception:
        return None


def _spelled(tokens: Sequence[Token]) -> str:
    return " ".join(token.text for token in tokens)


def _outside_brackets(tokens: list[Token]) -> Iterator[tuple[int, Token]]:
    depth = 0
    for index, token in enumerate(tokens):
        if token.text in OPENING:
            depth += 1
        elif token.text in CLOSING:
            depth -= 1
        if depth <= 0:
            yield index, token


def _asked_and_value(tokens: list[Token]) -> Relation | None:
    """Reads `P(X = 3) = 1/2` and the like, where only the right side is understood."""
    spelled = _spelled(tokens)
    if _LABELLED_OPTION.match(spelled):
        return None
    is_known = _ASKED_FOR.match(spelled) or _COMBINED_FUNCTIONS.match(spelled)
    for index, token in _outside_brackets(tokens):
        if token.text in ("=", "≈"):
            asked, value = _verbatim(tokens[:index]), _try_to_read(tokens[index + 1 :])
            # With other notation, this is an equation, and the 0 is not its answer.
            if not is_known and (index == 0 or _spelled(tokens[index + 1 :]) == "0"):
                return None
            if isinstance(value, Relation):
                return Relation((asked, *value.sides), (token.text, *value.operators))
            items = value.items if isinstance(value, Unordered) else ()
            is_one_value = not any(isinstance(item, Relation) for item in items)
            return Relation((asked, value), (token.text,)) if value and is_one_value else None
        if token.kind == "word" or token.text in SEPARATORS + RELATIONS:
            break
        is_coefficient = index == 0 and token.kind == "number"
        if not is_known and (is_coefficient or token.text in ("+", "-", r"\neg", r"\not", *_CONNECTIVES)):
            break
    return None


def _phrase(tokens: list[Token]) -> Phrase:
    """Cuts the text at its words and punctuation, and reads the formulas between them."""
    parts: list[Value] = []
    start = 0
    for index, token in _outside_brackets(tokens):
        if token.kind != "word" and token.text not in _PUNCTUATION + _CONNECTIVES:
            continue
        parts += _formula(tokens[start:index])
        is_after_label = token.text == ":" and start == index
        is_condition = token.text in ("if", "for", "when") and index > 0 and tokens[index - 1].text == "&"
        if not (token.text in _PUNCTUATION or is_after_label or is_condition):
            # A capital starts a sentence, but Co is not CO and mV is not MV.
            is_english = len(token.text) > 2 or token.text.lower() in {"no", *vocabulary.SHORT_WORDS}
            word = token.text.lower() if is_english and token.text.istitle() else token.text
            parts.append(Verbatim(vocabulary.unit(word) or word))
        start = index + 1
    return Phrase((*parts, *_formula(tokens[start:])))


def _formula(tokens: list[Token]) -> list[Value]:
    if not tokens:
        return []
    if _LABELLED_OPTION.match(_spelled(tokens)):
        return [_verbatim(tokens)]
    return [_try_to_read(tokens) or _asked_and_value(tokens) or _verbatim(tokens)]


def _verbatim(tokens: list[Token]) -> Verbatim:
    return Verbatim(re.sub(r"\{ (\d|[^\d\s]+) \}", r"\1", _spelled(tokens)))


def _read_tokens(tokens: list[Token]) -> Value:
    while tokens and tokens[-1].text in (".", ","):
        tokens = tokens[:-1]
    if tokens and tokens[0].text in ("=", "≈"):
        tokens = tokens[1:]
    if re.fullmatch(r"[^,]*[\d)}] \\ldots", _spelled(tokens)) and "*" not in _spelled(tokens):
        tokens = tokens[:-1]  # As in 3.14159...
    spelled = _spelled(tokens)
    if option := _OPTION.fullmatch(spelled):
        return Words(option[1].lower())
    if option := _LABELLED_OPTION.match(spelled):
        if _ANOTHER_OPTION.search(spelled[option.end() :]):
            raise UnreadableError("it names several options")
        rest = tokens[len(option[0].split()) :]
        is_formula = rest[0].text in ("^", "=", "_")
        if not is_formula:
            return Choice(Words((option[1] or option[2]).lower()), _read_in_full(rest))
    if _PART_LABELS.match(spelled) or _COMBINED_FUNCTIONS.match(spelled):
        raise UnreadableError("its brackets are not factors")
    if _MODULUS.search(spelled):
        return _congruence(spelled)
    parser = AnswerParser(tokens)
    listed = parser.items()
    if parser.position < len(tokens):
        raise UnreadableError(f"{parser.peek().text} is left over")
    return listed.items[0] if len(listed.items) == 1 else listed


def _congruence(spelled: str) -> Congruence:
    moduli = {int("".join(groups)) for groups in _MODULUS.findall(spelled)}
    listed = _read_tokens(tokenize(_MODULUS.sub("", spelled)))
    residues, unknowns = [], set()
    for item in listed.items if isinstance(listed, Unordered) else (listed,):
        *left, residue = (
            item.sides if isinstance(item, Relation) and set(item.operators) == {"="} else (item,)
        )
        if not (isinstance(residue, Quantity) and residue.expr.is_Integer):
            raise UnreadableError("a residue is not a whole number")
        residues.append(int(residue.expr))
        unknowns.update(left[:1])
    if len(moduli) > 1 or 0 in moduli or len(unknowns) > 1:
        raise UnreadableError("it is not one congruence")
    return Congruence(tuple(residues), moduli.pop(), next(iter(unknowns), None))
