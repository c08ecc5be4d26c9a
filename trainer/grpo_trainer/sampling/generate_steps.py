"""Samples single answers with Transformers' `generate`, for the models and options that only it knows."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from transformers import GenerationConfig

from grpo_api.base import Json
from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.rollout import Request, Rollout, seed_of
from grpo_trainer.storage.model_files import token_ids


def generation_config(
    sampling: Sampling, stop_ids: Collection[int], pad_id: int | None, generation_kwargs: Json
) -> Any:
    """Gives the settings of `generate`. Raises ValueError if Transformers refuses them."""
    options: Json = {
        "max_new_tokens": sampling.max_completion_tokens,
        "do_sample": sampling.temperature > 0,
        "repetition_penalty": sampling.repetition_penalty,
        "eos_token_id": list(stop_ids) or None,
        "pad_token_id": pad_id or 0,
        "disable_compile": True,
    }
    if sampling.temperature > 0:
        options |= {
            "temperature": float(sampling.temperature),
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p or None,
        }
    return GenerationConfig(**options | generation_kwargs)


class GenerateSteps:
    """Completes a whole batch in each step. The draws follow from the seeds of all its requests together."""

    def __init__(
        self,
        model: Any,
        config: Any,
        stop_ids: Collection[int],
        policy_version: int,
        on_token: Callable[[], None],
    ) -> None:
        self._model, self._config, self._version, self._on_token = model, config, policy_version, on_token
        self._stop_ids = {*stop_ids, *token_ids(config.eos_token_id)}
        self._waiting: dict[str, Request] = {}

    def add(self, key: str, request: Request) -> None:
        self._waiting[key] = request

    def abort(self, key: str) -> None:
        self._waiting.pop(key, None)

    def step(self) -> list[tuple[str, Rollout]]:
        # A batch has one limit, and a longer one could take a row past the model's context.
        limit = next(iter(self._waiting.values())).max_tokens
        batch = {key: request for key, request in self._waiting.items() if request.max_tokens == limit}
        completions = self._generate(list(batch.values()), limit)
        return [
            (key, self._rollout(self._waiting.pop(key), ids))
            for key, ids in zip(batch, completions, strict=True)
        ]

    def _generate(self, requests: list[Request], limit: int | None) -> list[list[int]]:
        device, config = self._model.device, self._config
        if limit:
            config = GenerationConfig(**config.to_diff_dict() | {"max_new_tokens": limit})
        prompts = [list(request.prompt_ids) for request in requests]
        width = max(map(len, prompts))
        padded = [[config.pad_token_id] * (width - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]

        def report_token(_ids_BT: torch.Tensor, logits_BV: torch.Tensor) -> torch.Tensor:
            self._on_token()
            return logits_BV

        # `generate` draws from the global generator of its device, which dropout also uses.
        is_on_gpu = device.type == "cuda"
        generator = torch.cuda.default_generators[device.index] if is_on_gpu else torch.default_generator
        state = generator.get_state()
        generator.manual_seed(seed_of(*(request.seed for request in requests)))
        try:
            ids_BT = self._model.generate(
                input_ids=torch.tensor(padded, device=device),
                attention_mask=torch.tensor(mask, device=device),
                generation_config=config,
                logits_processor=[report_token],
                synced_gpus=False,  # the model is whole, so no rank needs another
            )
        finally:
            generator.set_state(state)
        completions: list[list[int]] = ids_BT[:, width:].tolist()
        return completions

    def _rollout(self, request: Request, ids: list[int]) -> Rollout:
        end = next((at + 1 for at, token in enumerate(ids) if token in self._stop_ids), None)
        return Rollout(request.prompt_ids, ids[:end], None, request.group, self._version, is_cut=end is None)
