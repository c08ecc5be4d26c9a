"""Steps vLLM's offline engine, for Colocated training and for benchmarks."""

from collections.abc import Collection
from typing import Any

from grpo_api.base import Json
from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.rollout import Request, Rollout, mean_entropy
from grpo_trainer.sampling.vllm_parameters import is_cut, request_parameters


class VllmSteps:
    """Steps the engine itself, since `LLM.generate` returns nothing until its last request has ended."""

    def __init__(
        self,
        engine: Any,
        sampling: Sampling,
        stop_ids: Collection[int],
        policy_version: int,
        overrides: Json | None = None,
        *,
        with_logprobs: bool = True,
    ) -> None:
        self._engine, self._sampling, self._stop_ids = engine, sampling, stop_ids
        self._version, self._overrides = policy_version, overrides or {}
        self._with_logprobs = with_logprobs
        self._requests: dict[str, Request] = {}

    def sampling_params(self, request: Request) -> Any:
        """Raises TypeError or ValueError for parameters that vLLM refuses."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

        parameters = request_parameters(request, self._sampling, self._stop_ids, self._overrides)
        if not self._with_logprobs:
            parameters["logprobs"] = None
        if isinstance(grammar := parameters.get("structured_outputs"), dict):
            parameters["structured_outputs"] = StructuredOutputsParams(**grammar)
        parameters.setdefault("detokenize", bool(parameters.get("stop")))
        return SamplingParams(**parameters, output_kind=RequestOutputKind.FINAL_ONLY)

    def add(self, key: str, request: Request) -> None:
        from vllm.inputs import tokens_input

        self._engine.add_request(key, tokens_input(list(request.prompt_ids)), self.sampling_params(request))
        self._requests[key] = request

    def abort(self, key: str) -> None:
        if self._requests.pop(key, None):
            self._engine.abort_request([key])

    def step(self) -> list[tuple[str, Rollout]]:
        ended = []
        for output in self._engine.step():
            if output.finished and (request := self._requests.pop(output.request_id, None)):
                ended.append((output.request_id, self._rollout(request, output.outputs[0])))
        return ended

    def _rollout(self, request: Request, sequence: Any) -> Rollout:
        was_cut, ids = is_cut(sequence.finish_reason), list(sequence.token_ids)
        logprobs, entropy = None, None
        if self._with_logprobs:
            logprobs = [choice[token].logprob for token, choice in zip(ids, sequence.logprobs, strict=True)]
            if request.with_entropy:
                entropy = mean_entropy(
                    [each.logprob for each in choice.values()] for choice in sequence.logprobs
                )
        return Rollout(
            request.prompt_ids, ids, logprobs, request.group, self._version, is_cut=was_cut, entropy=entropy
        )
