"""Sampling inside the trainer's process: with its own model, or with the vLLM that TRL has started."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.rollout import OnDone, Request, Rollout
from grpo_trainer.sampling.local import LocalSampler, Steps
from grpo_trainer.sampling.model_steps import ModelSteps
from grpo_trainer.sampling.own_model import sample
from grpo_trainer.sampling.vllm_steps import VllmSteps
from grpo_trainer.trl_adapter.colocated import send_weights


class OwnEngine:
    def __init__(self, trainer: GRPOTrainer, spec: GRPORunSpec, text: Callable[[Sequence[int]], str]) -> None:
        self._trainer, self._spec, self._text = trainer, spec, text
        if trainer.use_vllm:
            vllm = trainer.vllm_generation
            vllm.sync_weights = partial(send_weights, vllm, trainer.model, getattr(torch, spec.dtype))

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

    @contextlib.contextmanager
    def _whole_model(self) -> Iterator[Any]:
        trainer = self._trainer
        options = {"gradient_checkpointing_kwargs": trainer.args.gradient_checkpointing_kwargs}
        with (
            unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator, **options) as model,
            trainer.accelerator.autocast(),
        ):
            yield model

    @contextlib.contextmanager
    def _woken_vllm(self) -> Iterator[Any]:
        """As TRL does around a generation. Sleep drops the weights."""
        vllm = self._trainer.vllm_generation
        if vllm.enable_sleep_mode:
            if vllm._llm_weights_sleeping:
                vllm.sync_weights()
            vllm.llm.wake_up(tags=["kv_cache"])
        yield vllm.llm.llm_engine
        if vllm.enable_sleep_mode:
            vllm.llm.sleep(level=2)
            vllm._llm_weights_sleeping = True

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[LocalSampler]:
        sampling, stop_ids, has_vllm = self._spec.rollout, self._trainer.eos_token_ids, self._trainer.use_vllm
        with self._woken_vllm() if has_vllm else self._whole_model() as engine:
            steps: Steps = (
                VllmSteps(engine, sampling, stop_ids, policy_version)
                if has_vllm
                else ModelSteps(engine, sampling, stop_ids, self._text, policy_version)
            )
            with contextlib.closing(LocalSampler(steps)) as sampler:
                yield sampler

    def generate(self, requests: Sequence[Request], policy_version: int, on_done: OnDone) -> list[Rollout]:
        trainer = self._trainer
        if not self._needs_trl:
            with self._whole_model() as model:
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
