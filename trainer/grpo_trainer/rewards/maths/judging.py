"""The two ways for a reply to be right: it has a gold's spelling, or a gold's value."""

import functools
from collections.abc import Iterable

from grpo_trainer.rewards.maths.equality import equal
from grpo_trainer.rewards.maths.extraction import final_answer, final_spellings, gold_spellings
from grpo_trainer.rewards.maths.questions import Verdict
from grpo_trainer.rewards.maths.values import Value

_gold_spellings = functools.lru_cache(maxsize=1024)(gold_spellings)


def is_spelled_as_gold(golds: Iterable[str], reply: str) -> bool:
    """Whether the final answer is the text of one of the golds. Neither has to be understood."""
    spellings = final_spellings(reply)
    return any(spellings & _gold_spellings(gold) for gold in golds)


def verdict_by_value(golds: Iterable[Value], reply: str) -> Verdict:
    answer = final_answer(reply)
    if answer is None:
        return Verdict.NO_ANSWER
    verdict = Verdict.WRONG
    for gold in golds:
        try:
            if equal(gold, answer):
                return Verdict.RIGHT
        # Sympy fails with errors of many types, and the next gold may still be equal.
        except Exception:
            verdict = Verdict.UNDECIDED
    return verdict
