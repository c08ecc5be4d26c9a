"""What vLLM is told of a request, under the names that both its server and its `SamplingParams` have."""

from collections.abc import Collection

from grpo_api.base import Json
from grpo_api.rollout import Rollout as Sampling
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import SidecarError
from grpo_trainer.core.rollout import ALTERNATIVES, Request


def user_parameters(spec: GRPORunSpec) -> Json:
    """Gives the parameters that `trainerArgs` sets."""
    regex = spec.trainer_args.vllm_structured_outputs_regex
    grammar = {"structured_outputs": {"regex": regex}} if regex else {}
    return grammar | (spec.trainer_args.generation_kwargs or {})


def request_parameters(
    request: Request, sampling: Sampling, stop_ids: Collection[int], overrides: Json
) -> Json:
    """Gives all parameters of one request. `overrides` can change any but `seed` and `logprobs`."""
    return {
        "max_tokens": request.max_tokens or sampling.max_completion_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "stop_token_ids": list(stop_ids),
        **({"stop": list(request.stop), "include_stop_str_in_output": True} if request.stop else {}),
        **overrides,
        # Without a seed, two engines that share a group would draw the same completions.
        "seed": request.seed,
        "logprobs": ALTERNATIVES if request.with_entropy else 0,
    }


def is_cut(finish_reason: str | None) -> bool:
    if finish_reason not in ("stop", "length", "repetition"):
        raise SidecarError(f"vLLM gave up on a completion: {finish_reason}.")
    return finish_reason != "stop"
