"""The Transformers engine, which samples from the learner's own model."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.sampling.generate_steps import GenerateSteps, generation_config
from grpo_trainer.sampling.local import LocalSampler, Steps
from grpo_trainer.sampling.model_steps import ModelSteps, has_only_attention, require_only_attention
from grpo_trainer.sampling.policy import Policy, undone_if_abandoned
from grpo_trainer.storage.weights import base_of


def needs_generate(model: Any) -> bool:
    """Says whether the model's single answers have to come from Transformers' `generate`."""
    return not (has_only_attention(model) and base_of(model)._supports_logits_to_keep())


class InProcessEngine:
    def __init__(self, spec: GRPORunSpec, policy: Policy, on_token: Callable[[], None]) -> None:
        self._spec, self._policy, self._on_token = spec, policy, on_token
        self.is_in_lockstep = spec.training.shards_weights
        self._generation_config = None
        generation_kwargs = spec.trainer_args.generation_kwargs or {}
        if spec.has_episodes:
            require_only_attention(policy.model)
        elif generation_kwargs or needs_generate(policy.model):
            self._generation_config = generation_config(
                spec.rollout, policy.stop_ids, policy.tokenizer.pad_token_id, generation_kwargs
            )

    def take_metrics(self) -> dict[str, float]:
        return {}

    def sync(self, policy_version: int) -> None:
        """Does nothing, since the weights are the learner's own."""

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[LocalSampler]:
        with undone_if_abandoned(self._policy.whole()) as model:
            steps = self._steps(model, policy_version)
            sampler = LocalSampler(steps, self._on_token, for_episodes=self._spec.has_episodes)
            with contextlib.closing(sampler):
                yield sampler

    def _steps(self, model: Any, policy_version: int) -> Steps:
        spec, policy = self._spec, self._policy
        if self._generation_config is not None:
            return GenerateSteps(
                model, self._generation_config, policy.stop_ids, policy_version, self._on_token
            )
        return ModelSteps(
            model, spec.rollout, policy.stop_ids, policy.text, policy_version, for_episodes=spec.has_episodes
        )
