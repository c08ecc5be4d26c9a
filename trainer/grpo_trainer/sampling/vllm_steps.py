"""Steps vLLM's offline engine, for Colocated training and for benchmarks."""

from collections.abc import Collection, Iterator
from typing import Any

from grpo_api.base import Json
from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.errors import SidecarError
from grpo_trainer.core.rollout import ALTERNATIVES, Request, Rollout, mean_entropy


def parameters(sampling: Sampling, stop_ids: Collection[int], request: Request) -> Json:
    """Under the names that both vLLM's server and its `SamplingParams` have."""
    return {
        "max_tokens": request.max_tokens or sampling.max_completion_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "repetition_penalty": sampling.repetition_penalty,
        "stop_token_ids": list(stop_ids),
        **({"stop": list(request.stop), "include_stop_str_in_output": True} if request.stop else {}),
        # Without a seed, two engines that share a group would draw the same completions.
        "seed": request.seed,
        "logprobs": ALTERNATIVES * request.with_entropy,
    }


def is_cut(finish_reason: str | None) -> bool:
    if finish_reason not in ("stop", "length", "repetition"):
        raise SidecarError(f"vLLM gave up on a completion: {finish_reason}.")
    return finish_reason != "stop"


class VllmSteps:
    def __init__(
        self, engine: Any, sampling: Sampling, stop_ids: Collection[int], policy_version: int
    ) -> None:
        self._engine, self._sampling, self._stop_ids, self._version = (
            engine,
            sampling,
            stop_ids,
            policy_version,
        )
        self._requests: dict[str, Request] = {}

    def add(self, key: str, request: Request) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        given = parameters(self._sampling, self._stop_ids, request)
        sampling = SamplingParams(
            **given, detokenize=bool(request.stop), output_kind=RequestOutputKind.FINAL_ONLY
        )
        self._engine.add_request(key, tokens_input(list(request.prompt_ids)), sampling)
        self._requests[key] = request

    def abort(self, key: str) -> None:
        del self._requests[key]
        self._engine.abort_request([key])

    def step(self) -> Iterator[tuple[str, Rollout]]:
        for output in self._engine.step():
            if output.finished and (request := self._requests.pop(output.request_id, None)):
                (sequence,) = output.outputs
                ids, choices = list(sequence.token_ids), sequence.logprobs
                alternatives = ([each.logprob for each in choice.values()] for choice in choices)
                rollout = Rollout(
                    request.prompt_ids,
                    ids,
                    [choice[token].logprob for token, choice in zip(ids, choices, strict=True)],
                    request.group,
                    self._version,
                    is_cut=is_cut(sequence.finish_reason),
                    entropy=mean_entropy(alternatives) if request.with_entropy else None,
                )
                yield output.request_id, rollout
