"""Sampling inside the trainer's process: with its own model, or with the vLLM that TRL has started."""

from collections.abc import Sequence

from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation

from grpo_api.spec import GRPORunSpec
from grpo_trainer.engines.own_model import sample
from grpo_trainer.rollout import OnDone, Request, Rollout


class OwnEngine:
    def __init__(self, trainer: GRPOTrainer, spec: GRPORunSpec) -> None:
        self._trainer, self._spec = trainer, spec

    @property
    def _needs_trl(self) -> bool:
        """For vLLM, and for the options and models that only Transformers' `generate` knows."""
        trainer, args = self._trainer, self._trainer.args
        return bool(
            trainer.use_vllm
            or trainer.use_transformers_continuous_batching
            or args.generation_kwargs
            or args.cache_implementation
            or (self._spec.training.sharding == "ZeRO3" and not args.ds3_gather_for_generation)
            or trainer.model._is_stateful
            or not trainer.model._supports_logits_to_keep()
            or trainer.model.config.get_text_config() is not trainer.model.config
        )

    def sync(self, policy_version: int) -> None:
        if self._trainer.use_vllm:
            self._trainer.vllm_generation.sync_weights()
            self._trainer._last_loaded_step = policy_version

    def generate(self, requests: Sequence[Request], policy_version: int, on_done: OnDone) -> list[Rollout]:
        trainer = self._trainer
        if not self._needs_trl:
            options = {"gradient_checkpointing_kwargs": trainer.args.gradient_checkpointing_kwargs}
            with (
                unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, **options) as model,
                trainer.accelerator.autocast(),
            ):
                return sample(
                    model, requests, self._spec.rollout, trainer.eos_token_ids, policy_version, on_done
                )
        prompts = [list(request.prompt_ids) for request in requests]
        completions, logprobs = GRPOTrainer._generate_single_turn(
            trainer, prompts, None, {}, trainer.num_generations
        )
        return [
            Rollout(
                request.prompt_ids, list(ids), logprobs and logprobs[index], request.group, policy_version
            )
            for index, (request, ids) in enumerate(zip(requests, completions, strict=True))
        ]
