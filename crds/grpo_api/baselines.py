"""How a retriever compares with plain similarity, in the same words wherever that is shown."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from grpo_api.base import Document
from grpo_api.findings import Finding
from grpo_api.gains import gain_text

BaselineName = Literal["TopK", "Repeated"]
BASELINES: dict[BaselineName, str] = {"TopK": "top-k similarity", "Repeated": "repeated similarity"}


class Baseline(Document):
    """Plain similarity with the untrained encoder, on the same questions."""

    name: BaselineName = Field(
        description="TopK takes the passages most like the question. Repeated adds each one that it takes to "
        "the query."
    )
    score: float = Field(ge=0, le=1, description="Its score.")
    gain: float = Field(ge=-1, le=1, description="The retriever's mean lead over it, paired by question.")
    gain_low: float = Field(ge=-10, le=10, description="Lower end of that lead's 95% interval.")
    gain_high: float = Field(ge=-10, le=10, description="Upper end of that interval.")

    @property
    def is_beaten(self) -> bool:
        return self.gain_low > 0

    @property
    def text(self) -> str:
        return f"against {BASELINES[self.name]} ({self.score:.3f}), {gain_text(self)}"


def hardest(baselines: Sequence[Baseline] | None) -> Baseline | None:
    """The one that is least clearly beaten."""
    return min(baselines or (), key=lambda each: each.gain_low, default=None)


def not_beaten(benchmark: str, step: int, baseline: Baseline | None) -> Finding | None:
    """The finding on a run's best step, unless that leads the baseline beyond noise."""
    if baseline is None or baseline.is_beaten:
        return None
    return Finding(
        reason="NoBetterThanSimilarity",
        message=f"Step {step} is the best on {benchmark[:63]}, but is not shown to beat plain similarity: "
        f"{baseline.text}. Train on more questions or for longer, score more questions, or use similarity.",
    )
