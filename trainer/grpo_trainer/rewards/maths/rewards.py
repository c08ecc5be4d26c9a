"""The rewards that depend on whether a maths answer is right."""

from collections.abc import Sequence

from grpo_api.rewards import Reward
from grpo_trainer.rewards import shaping
from grpo_trainer.rewards.maths.golds import accepted_answers, gold_fault, is_malformed
from grpo_trainer.rewards.maths.pool import MathsPool
from grpo_trainer.rewards.maths.questions import Question, Verdict
from grpo_trainer.rewards.samples import OUTAGE, Mark, Sample, bad_row
from grpo_trainer.rewards.thinking import reply

DEFAULT_SECONDS = 5.0

_EVENTS = {
    Verdict.TIMEOUT: "math_timeouts",
    Verdict.NO_ANSWER: "no_answer",
    Verdict.UNDECIDED: "math_undecided",
}


async def mark_maths(
    rewards: Sequence[Reward], samples: Sequence[Sample], pool: MathsPool
) -> dict[str, list[Mark]]:
    """Judges the samples' answers, and returns their marks by the reward's label.

    For `length` they only say who is right: its value depends on the group.
    """
    questions = {reward.label: [_question(reward, sample) for sample in samples] for reward in rewards}
    verdicts = await pool.judge(each for asked in questions.values() for each in asked if each.golds)
    return {
        reward.label: [
            _mark(reward, sample, verdicts[question]) if question.golds else _without_gold(reward, sample)
            for sample, question in zip(samples, questions[reward.label], strict=True)
        ]
        for reward in rewards
    }


def _question(reward: Reward, sample: Sample) -> Question:
    golds = accepted_answers(sample.row[reward.data_column or ""])
    return Question(golds, reply(sample), reward.timeout_seconds or DEFAULT_SECONDS)


def _without_gold(reward: Reward, sample: Sample) -> Mark:
    """A row that only lacks a gold keeps its other rewards, as a code problem among maths problems must."""
    column = reward.data_column or ""
    cell = sample.row[column]
    return (
        bad_row(f"column {column!r} {gold_fault(cell)}")
        if is_malformed(cell)
        else Mark(None, "unreadable_gold")
    )


def _mark(reward: Reward, sample: Sample, verdict: Verdict) -> Mark:
    if verdict is Verdict.OUTAGE:
        return OUTAGE
    correct = verdict is Verdict.RIGHT
    if reward.name == "cosine":
        return Mark(shaping.cosine(reward, len(sample.completion), correct=correct), _EVENTS.get(verdict))
    return Mark(float(correct), _EVENTS.get(verdict))
