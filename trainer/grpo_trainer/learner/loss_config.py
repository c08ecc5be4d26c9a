"""The settings of the policy's loss, and how they follow from a spec. Names and defaults are TRL's."""

import math
from dataclasses import dataclass, fields

from grpo_api.logprobs import compared_temperature, gap_limit, has_grammar
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Loss
from grpo_trainer.core.errors import RunFailure


@dataclass(frozen=True)
class SamplerConfig:
    """What the learner knows of a sampler whose probabilities are not exactly its own."""

    temperature: float
    """That of the log-probabilities that it reports."""
    gap_limit: float
    has_grammar: bool
    settings: str | None
    """The field of the spec that can give it an image and arguments."""


@dataclass(frozen=True)
class LossConfig:
    loss: Loss = "dapo"
    beta: float = 0.0
    kl: str | None = None
    """One of verl's estimators, in place of TRL's."""
    epsilon: float = 0.2
    epsilon_high: float = 0.2
    temperature: float = 1.0
    needs_old_logprobs: bool = False
    """Whether the weights move between a batch's sampling and its last use."""
    has_fixed_micro_batches: bool = False
    """Whether means are over TRL's micro-batches, as for single answers, and not over a whole update."""
    is_packed: bool = True
    pass_tokens: int = 1024
    """On one rank."""
    context_parallel: int = 1
    longest_sequence: int = 1024
    sampler: SamplerConfig | None = None

    # These are keys of `trainerArgs`.
    cast_lm_head_to_fp32: bool = False
    delta: float | None = None
    entropy_coef: float = 0.0
    entropy_coef_delta: float = 0.005
    entropy_coef_max: float = 1.0
    entropy_coef_min: float = 0.0
    entropy_target: float = 0.2
    importance_sampling_level: str = "token"
    off_policy_mask_threshold: float | None = None
    pad_to_multiple_of: int | None = None
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    sapo_temperature_neg: float = 1.05
    sapo_temperature_pos: float = 1.0
    sync_ref_model: bool = False
    top_entropy_quantile: float = 1.0
    use_adaptive_entropy: bool = False
    use_bias_correction_kl: bool = True
    vespo_k_neg: float = 3.0
    vespo_k_pos: float = 2.0
    vespo_lambda_neg: float = 2.0
    vespo_lambda_pos: float = 3.0
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_correction: bool = True
    # TRL's default weighs whole sequences, and a product of many ratios leaves a long one little weight.
    vllm_importance_sampling_mode: str = "token_truncate"

    @property
    def has_entropy_bonus(self) -> bool:
        return bool(self.entropy_coef or self.use_adaptive_entropy)

    @property
    def coupling(self) -> str | None:
        """The setting, if any, that ties the loss to TRL's own micro-batches."""
        if self.top_entropy_quantile < 1:
            return "top_entropy_quantile"
        return "the entropy bonus" if self.has_entropy_bonus and self.has_fixed_micro_batches else None


def _conflict(config: LossConfig, spec: GRPORunSpec) -> str | None:
    low, high = config.vllm_importance_sampling_clip_min, config.vllm_importance_sampling_clip_max
    if low is not None and low >= (math.inf if high is None else high):
        return f"vllm_importance_sampling_clip_min is {low}. Set it below the clip_max of {high}."
    weighs_sequences = config.vllm_importance_sampling_mode.startswith("sequence")
    if config.loss == "vespo" and config.sampler and weighs_sequences:
        return "vllm_importance_sampling_mode: vespo needs a weight for each token. Use token_truncate."
    if config.sync_ref_model and spec.training.lora:
        return "sync_ref_model: with LoRA the frozen weights are the reference, and cannot move. Remove it."
    return None


def loss_config(spec: GRPORunSpec) -> LossConfig:
    algorithm, given = spec.algorithm, spec.trainer_args.to_json()
    settings = {"Sidecar": "spec.rollout.sidecar", "Pool": "spec.rollout.pool"}.get(spec.engine)
    sampler = SamplerConfig(compared_temperature(spec), gap_limit(spec), has_grammar(spec), settings)
    config = LossConfig(
        loss=algorithm.loss,
        beta=algorithm.beta,
        kl=algorithm.kl,
        epsilon=algorithm.epsilon,
        epsilon_high=algorithm.epsilon_high or algorithm.epsilon,
        temperature=spec.rollout.temperature,
        needs_old_logprobs=spec.training.gradient_accumulation_steps % spec.passes_per_batch != 0,
        has_fixed_micro_batches=not spec.has_episodes,
        is_packed=spec.update.packed,
        pass_tokens=spec.pass_tokens,
        context_parallel=spec.training.context_parallel,
        longest_sequence=spec.max_sequence_tokens,
        sampler=None if spec.engine == "Transformers" else sampler,
        **{field.name: given[field.name] for field in fields(LossConfig) if field.name in given},
    )
    if conflict := _conflict(config, spec):
        raise RunFailure("InvalidSpec", f"spec.trainerArgs.{conflict}")
    return config
