"""Which log-probabilities vLLM reports, and how far they may be from the trainer's."""

from typing import Literal

from grpo_api.spec import GRPORunSpec

# The mean gap that rounding may explain, at a temperature of 1.
_ROUNDING = {"float32": 0.02, "bfloat16": 0.15, "float16": 0.15}


def logprobs_mode(spec: GRPORunSpec) -> Literal["raw_logprobs", "processed_logprobs"]:
    """Chooses which log-probabilities vLLM reports.

    Processed ones come after the temperature, the filters and the penalties, and raw ones before them all.
    Of these the trainer applies only the temperature, so processed ones compare with its own only while
    nothing else is on. `generation_kwargs` can turn on any of them.
    """
    rollout = spec.rollout
    is_filtered = rollout.top_p < 1 or rollout.top_k or rollout.min_p or rollout.repetition_penalty != 1
    return "raw_logprobs" if is_filtered or spec.trainer_args.generation_kwargs else "processed_logprobs"


def compared_temperature(spec: GRPORunSpec) -> float:
    """The temperature of the log-probabilities that vLLM reports."""
    return 1.0 if logprobs_mode(spec) == "raw_logprobs" else spec.rollout.temperature


def gap_limit(spec: GRPORunSpec) -> float:
    """The largest mean gap between equal weights. A temperature below 1 enlarges the logits' rounding."""
    return spec.rollout.max_logprob_gap or _ROUNDING[spec.dtype] / min(compared_temperature(spec), 1)


def has_grammar(spec: GRPORunSpec) -> bool:
    """Whether a grammar constrains sampling.

    vLLM applies it before even the raw log-probabilities, so each allowed token seems likelier.
    """
    args = spec.trainer_args
    return bool(args.vllm_structured_outputs_regex or "structured_outputs" in (args.generation_kwargs or {}))
