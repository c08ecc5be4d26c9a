"""The policy's loss, as pure functions of tensors. Tests hold it to TRL's gradient for every kind.

A name's suffix is its shape: B counts sequences, and C the tokens of the longest completion. Where a setting
judges whole sequences, C is 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from grpo_trainer.learner.loss_config import LossConfig

_LOG_BOUND = 20.0
_LOWEST_LOG_WEIGHT = math.log(1e-8)

# Each takes log p_ref - log p.
VERL_ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "kl": lambda gap: -gap,
    "abs": torch.abs,
    "mse": lambda gap: gap.square() / 2,
    "low_var_kl": lambda gap: ((near := gap.clamp(-20, 20)).exp() - near - 1).clamp(-10, 10),
}


@dataclass(frozen=True)
class Tokens:
    """What the loss reads of a micro-batch. Only `logprobs_BC` has a gradient."""

    logprobs_BC: torch.Tensor
    mask_BC: torch.Tensor
    """1 for each token that the model wrote."""
    advantages_BC: torch.Tensor
    old_logprobs_BC: torch.Tensor
    sampler_logprobs_BC: torch.Tensor
    reference_logprobs_BC: torch.Tensor | None = None
    importance_BC: torch.Tensor | None = None


Watched = dict[str, torch.Tensor]
"""By metric: the values whose mean it is."""


def sequence_mean(values_BC: torch.Tensor, mask_BC: torch.Tensor) -> torch.Tensor:
    return (values_BC * mask_BC).sum(1, keepdim=True) / mask_BC.sum(1, keepdim=True).clamp(min=1)


def _clipped(ratio_BC: torch.Tensor, tokens: Tokens, config: LossConfig) -> tuple[torch.Tensor, Watched]:
    """PPO's pessimistic bound. `delta` also caps the ratio where the advantage is negative."""
    low, high, advantages_BC = 1 - config.epsilon, 1 + config.epsilon_high, tokens.advantages_BC
    capped_BC = ratio_BC if config.delta is None else ratio_BC.clamp(max=config.delta)
    gain_BC = torch.minimum(capped_BC * advantages_BC, ratio_BC.clamp(low, high) * advantages_BC)
    is_low_BC, is_high_BC = (capped_BC < low) & (advantages_BC < 0), (capped_BC > high) & (advantages_BC > 0)
    return gain_BC, {
        "clip_ratio/low_mean": is_low_BC,
        "clip_ratio/high_mean": is_high_BC,
        "clip_ratio/region_mean": is_low_BC | is_high_BC,
    }


def _cispo(ratio_BC: torch.Tensor, tokens: Tokens, config: LossConfig) -> tuple[torch.Tensor, Watched]:
    """The ratio is a capped weight with no gradient, so no token drops out."""
    weight_BC = ratio_BC.detach().clamp(max=config.epsilon_high)
    is_capped_BC = (ratio_BC > config.epsilon_high) & (tokens.advantages_BC > 0)
    return weight_BC * tokens.advantages_BC * tokens.logprobs_BC, {"cispo_clip_ratio": is_capped_BC}


def _sapo(ratio_BC: torch.Tensor, tokens: Tokens, config: LossConfig) -> tuple[torch.Tensor, Watched]:
    """A smooth gate in place of clipping, with a slope of 1 at a ratio of 1."""
    is_gain_BC = tokens.advantages_BC > 0
    steepness_BC = torch.where(is_gain_BC, config.sapo_temperature_pos, config.sapo_temperature_neg)
    return 4 / steepness_BC * (steepness_BC * (ratio_BC - 1)).sigmoid() * tokens.advantages_BC, {}


def _vespo(ratio_BC: torch.Tensor, tokens: Tokens, config: LossConfig) -> tuple[torch.Tensor, Watched]:
    """Weighs a sequence by w^k exp(lambda (1 - w)), where w is its whole ratio to the sampler."""
    logs_BC = (tokens.logprobs_BC.detach() - tokens.old_logprobs_BC).clamp(-_LOG_BOUND, _LOG_BOUND)
    if tokens.importance_BC is not None:
        logs_BC = logs_BC + tokens.importance_BC.log().clamp(_LOWEST_LOG_WEIGHT, _LOG_BOUND)
    log_w_B1 = (logs_BC * tokens.mask_BC).sum(1, keepdim=True).clamp(_LOWEST_LOG_WEIGHT, _LOG_BOUND)
    is_gain_BC = tokens.advantages_BC >= 0
    power_BC = torch.where(is_gain_BC, config.vespo_k_pos, config.vespo_k_neg)
    decay_BC = torch.where(is_gain_BC, config.vespo_lambda_pos, config.vespo_lambda_neg).clamp(min=1e-4)
    weight_BC = (power_BC * log_w_B1 + decay_BC * (1 - log_w_B1.exp())).exp().nan_to_num(0, 0, 0)
    return weight_BC * tokens.advantages_BC * tokens.logprobs_BC, {"vespo/phi_seq_mean": weight_BC}


_GAINS = {"cispo": _cispo, "sapo": _sapo, "vespo": _vespo}


def _is_near_sampler(tokens: Tokens, threshold: float) -> torch.Tensor:
    """A sequence is not pushed further down once the policy has moved too far from its sampler."""
    gap_BC = (tokens.sampler_logprobs_BC - tokens.logprobs_BC.detach()).nan_to_num(0)
    return (tokens.advantages_BC >= 0) | (sequence_mean(gap_BC, tokens.mask_BC) <= threshold)


def _kl(ratio_BC: torch.Tensor, tokens: Tokens, config: LossConfig) -> torch.Tensor:
    assert tokens.reference_logprobs_BC is not None
    gap_BC = tokens.reference_logprobs_BC - tokens.logprobs_BC
    if config.kl:
        return VERL_ESTIMATORS[config.kl](gap_BC)
    estimate_BC = gap_BC.exp() - gap_BC - 1
    return estimate_BC * ratio_BC if config.use_bias_correction_kl else estimate_BC


def token_losses(
    tokens: Tokens, config: LossConfig, is_chosen_BC: torch.Tensor | None = None
) -> tuple[torch.Tensor, Watched]:
    """The loss of each token. Those that are not chosen keep only their KL term."""
    log_ratio_BC = tokens.logprobs_BC - tokens.old_logprobs_BC
    if config.importance_sampling_level == "sequence":
        log_ratio_BC = sequence_mean(log_ratio_BC, tokens.mask_BC)
    ratio_BC = log_ratio_BC.exp()
    gain_BC, watched = _GAINS.get(config.loss, _clipped)(ratio_BC, tokens, config)
    if config.off_policy_mask_threshold is not None:
        gain_BC = gain_BC * _is_near_sampler(tokens, config.off_policy_mask_threshold)
    if is_chosen_BC is not None:
        gain_BC = gain_BC * is_chosen_BC
    if tokens.importance_BC is not None and config.loss != "vespo":
        gain_BC = gain_BC * tokens.importance_BC
    if not config.beta:
        return -gain_BC, watched
    kl_BC = _kl(ratio_BC, tokens, config)
    return config.beta * kl_BC - gain_BC, watched | {"kl": kl_BC}
