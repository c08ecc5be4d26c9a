"""What a diagnosis of a run's learning can find."""

from typing import Literal

from pydantic import Field

from grpo_api.base import Document

MAX_FINDING_CHARS = 400

FindingReason = Literal[
    "Diverged",
    "Collapsed",
    "NoSignal",
    "Truncated",
    "NotImproving",
    "RewardHacking",
    "StaleWeights",
    "NoCheckpoints",
    "TooEarly",
    "NoUpdates",
    "GradingErrors",
    "OffPolicy",
    "TrainerWaits",
    "SamplersWait",
    "NoBetterThanSimilarity",
]

# The other reasons are risks: a run that has them may still learn.
NOT_LEARNING: tuple[FindingReason, ...] = (
    "Diverged",
    "Collapsed",
    "NoSignal",
    "NotImproving",
    "RewardHacking",
    "NoUpdates",
)

# These say only that the run could be faster or cheaper.
OF_SPEED: tuple[FindingReason, ...] = ("TrainerWaits", "SamplersWait")


class Finding(Document):
    """One thing that the metrics say about a run's learning."""

    reason: FindingReason = Field(description="What was found, for programs.")
    message: str = Field(max_length=MAX_FINDING_CHARS, description="The evidence, and what to try.")
    since_step: int | None = Field(
        None,
        ge=0,
        le=2**53,
        description="Diverged, NoUpdates: the first step of the bad stretch. Collapsed: the last step of "
        "the peak. RewardHacking: the step by which the main reward had fallen to 0, if it has.",
    )
