"""What follows from the gap between the trainer's log-probability of a token and the sampler's.

A gap is the trainer's less the sampler's. It is NaN for a token that either has not scored.
"""

import numpy as np

from grpo_trainer.core.errors import SamplerMismatch
from grpo_trainer.core.gaps import excessive_mean
from grpo_trainer.learner.loss_config import SamplerConfig

_LARGEST_EXPONENT = 80


def importance_weights(gap_C: np.ndarray, mode: str, low: float | None, high: float | None) -> np.ndarray:
    """TRL's correction of one completion: a weight for each token or, in a `sequence` mode, one for all."""
    gap_C = np.nan_to_num(gap_C)
    exponents = gap_C.sum(keepdims=True) if mode.startswith("sequence") else gap_C
    ratios = np.exp(np.minimum(exponents, _LARGEST_EXPONENT))
    bounded = ratios.clip(-np.inf if low is None else low, np.inf if high is None else high)
    return np.asarray(bounded if mode.endswith("truncate") else ratios * (bounded == ratios), np.float32)


def excessive_gap(gaps_N: np.ndarray, sampler: SamplerConfig) -> float | None:
    """The mean size of these gaps, if it is above the limit by more than a few odd tokens could put it."""
    gaps_N = gaps_N[np.isfinite(gaps_N)].astype(np.float64)
    return excessive_mean(gaps_N.clip(min=0) if sampler.has_grammar else np.abs(gaps_N), sampler.gap_limit)


def sampler_mismatch(gap: float, rank: int, sampler: SamplerConfig) -> SamplerMismatch:
    return SamplerMismatch(
        f"vLLM and the trainer should hold the same weights, but in the first batch of rank {rank} their "
        f"log-probabilities differ by {gap:.2g} a token, and the limit is {sampler.gap_limit:.2g}",
        sampler.settings,
    )
