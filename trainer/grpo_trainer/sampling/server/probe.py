"""Judges a server's weights by how it scores a text that the learner has scored too."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from grpo_trainer.core.gaps import excessive_mean
from grpo_trainer.sampling.wire import Release

_GAP_OF_NO_NUMBER = 100.0
# An update shows once it moves the learner's scores by more than this, and by that many times the server's
# rounding. A server that has it then moves by over half as much.
_LEAST_MOVE, _TIMES_ROUNDING, _SHARE_OF_MOVE = 1e-4, 5, 0.1


@dataclass(frozen=True)
class Probe:
    """The log-probabilities of the text's tokens, under one release."""

    release: Release
    wanted_T: NDArray[np.float64]
    found_T: NDArray[np.float64]

    @classmethod
    def of(cls, release: Release, found: list[float]) -> Self:
        return cls(release, np.asarray(release.probe_logprobs), np.asarray(found))

    def fault(self, before: Self | None) -> str | None:
        """`before` is the last probe that had none."""
        gaps_T = np.abs(self.found_T - self.wanted_T)[np.isfinite(self.wanted_T)]
        gaps_T = np.nan_to_num(gaps_T, nan=_GAP_OF_NO_NUMBER, posinf=_GAP_OF_NO_NUMBER)
        start, limit = f"with the weights of step {self.release.version}", self.release.gap_limit
        if (gap := excessive_mean(gaps_T, limit)) is not None:
            return (
                f"{start}, its log-probabilities differ from the trainer's by {gap:.2g} a token, and the "
                f"limit is {limit:.2g}"
            )
        if before and self._has_stood_still(before):
            return f"{start}, its log-probabilities are still those of step {before.release.version}"
        return None

    def _has_stood_still(self, before: Self) -> bool:
        """One lost update is seldom beyond the limit, which has to allow for rounding."""
        rounding = np.abs(before.found_T - before.wanted_T).mean()
        wanted = np.abs(self.wanted_T - before.wanted_T).mean()
        found = np.abs(self.found_T - before.found_T).mean()
        return bool(wanted > max(_LEAST_MOVE, _TIMES_ROUNDING * rounding) and found < _SHARE_OF_MOVE * wanted)
