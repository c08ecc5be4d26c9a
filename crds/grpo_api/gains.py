"""What a gain over the starting model says, in the same words wherever one is shown."""

from typing import Literal, Protocol

Verdict = Literal["Better", "Worse", "Unclear"]
VERDICT_DESCRIPTION = "Better if that interval lies above 0, Worse if it lies below, and otherwise Unclear."


class HasGain(Protocol):
    @property
    def gain(self) -> float | None: ...

    @property
    def gain_low(self) -> float | None: ...

    @property
    def gain_high(self) -> float | None: ...


def verdict_of(low: float | None, high: float | None) -> Verdict | None:
    """Judges a gain by the two ends of its interval."""
    if low is None or high is None:
        return None
    return "Better" if low > 0 else "Worse" if high < 0 else "Unclear"


def gain_text(score: HasGain) -> str:
    """Formats a gain, as in `-0.310 (-0.402 to -0.205): worse`. With no gain the text is empty."""
    verdict = verdict_of(score.gain_low, score.gain_high)
    if score.gain is None or verdict is None:
        return ""
    return f"{score.gain:+.3f} ({score.gain_low:+.3f} to {score.gain_high:+.3f}): {verdict.lower()}"
