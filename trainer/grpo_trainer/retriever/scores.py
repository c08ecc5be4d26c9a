"""Exact match and F1, of chosen passages and of answers."""

import re
import string
from collections import Counter
from collections.abc import Collection, Hashable, Iterable

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")


def _f1(found: Iterable[Hashable], wanted: Iterable[Hashable]) -> float:
    first, second = Counter(found), Counter(wanted)
    return 2 * (first & second).total() / (first.total() + second.total())


def fact_em(chosen: Collection[int], gold: Collection[int]) -> float:
    """Gives 1 if every gold passage is chosen. Extra passages do no harm."""
    return float(set(gold) <= set(chosen))


def fact_f1(chosen: Collection[int], gold: Collection[int]) -> float:
    return _f1(chosen, gold)


def _words(text: str) -> list[str]:
    # The band "The The" would otherwise have no words, and so equal an empty reply.
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split() or text.lower().split()


def answer_em(reply: str, answers: Collection[str]) -> float:
    return float(_words(reply) in map(_words, answers))


def answer_f1(reply: str, answers: Collection[str]) -> float:
    return max(_f1(_words(reply), _words(answer)) for answer in answers)
