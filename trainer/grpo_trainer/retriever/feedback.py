"""What picks earn: from the gold passages, or from a reader's answer."""

from collections.abc import Callable, Sequence

from grpo_api.retriever import Feedback, RetrieverRunSpec
from grpo_trainer.retriever.model import State
from grpo_trainer.retriever.questions import Question
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.scores import answer_em

Picked = Sequence[tuple[Question, State]]
"""The states just after a pick."""
Pay = Callable[[Picked], list[float]]
"""A reward function, which gives a value for each pick."""


def gold_payment(settings: Feedback, gold: frozenset[int], chosen: Sequence[int]) -> float:
    """Returns the reward of the last pick, which is 0 unless that pick completes the gold passages."""
    if chosen[-1] not in gold or not gold.issubset(chosen):
        return 0.0
    share = 0.5 + 0.5 * len(gold) / (len(chosen) + 1e-5) if settings.penalize_extra_picks else 1
    return settings.scale * share


def from_gold(settings: Feedback) -> Pay:
    return lambda picked: [gold_payment(settings, question.gold, state.chosen) for question, state in picked]


def from_reader(spec: RetrieverRunSpec, reader: ReaderClient) -> Pay:
    def pay(picked: Picked) -> list[float]:
        replies = reader.answer([(state.question, state.evidence(spec.retrieval)) for _, state in picked])
        pairs = zip(replies, picked, strict=True)
        return [spec.feedback.scale * answer_em(reply, question.answers) for reply, (question, _) in pairs]

    return pay
