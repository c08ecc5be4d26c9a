"""The rewards that depend on whether a maths answer is right."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_api.rewards import Reward
from grpo_trainer.rewards import shaping
from grpo_trainer.rewards.maths.pool import MathsPool
from grpo_trainer.rewards.maths.questions import Question, Verdict
from grpo_trainer.rewards.samples import OUTAGE, Mark, RewardError, Sample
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
    """Marks by label. For `length` they only say who is right: its value depends on the group."""
    questions = {
        reward.label: [_question(reward, sample, index) for index, sample in enumerate(samples)]
        for reward in rewards
    }
    verdicts = await pool.judge(question for asked in questions.values() for question in asked)
    return {
        reward.label: [
            _mark(reward, sample, verdicts[question])
            for sample, question in zip(samples, questions[reward.label], strict=True)
        ]
        for reward in rewards
    }


def _question(reward: Reward, sample: Sample, index: int) -> Question:
    gold = sample.row[reward.data_column or ""]
    if isinstance(gold, list | tuple) and len(gold) <= 1:
        gold = gold[0] if gold else None
    if isinstance(gold, Mapping | list | tuple | bytes):
        raise RewardError(
            f"reward {reward.label}: column {reward.data_column!r} holds {gold!r:.80}, not one answer. "
            "Store the answer as text or a number, or name another column with `column`.",
            index,
        )
    return Question(_as_text(gold), reply(sample), reward.timeout_seconds or DEFAULT_SECONDS)


def _as_text(gold: Any) -> str:
    if not isinstance(gold, float):
        return "" if gold is None else str(gold)
    # Fifteen digits drop the noise of binary fractions, as in 0.30000000000000004.
    return str(gold) if gold.is_integer() else f"{gold:.15g}"


def _mark(reward: Reward, sample: Sample, verdict: Verdict) -> Mark:
    if verdict is Verdict.OUTAGE:
        return OUTAGE
    if verdict is Verdict.UNREADABLE_GOLD:
        return Mark(None, "unreadable_gold")
    correct = verdict is Verdict.RIGHT
    if reward.name == "cosine":
        return Mark(shaping.cosine(reward, len(sample.completion), correct=correct), _EVENTS.get(verdict))
    return Mark(float(correct), _EVENTS.get(verdict))
