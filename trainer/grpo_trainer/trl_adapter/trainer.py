"""TRL's GRPOTrainer, with our sampling, grading and saving in place of its own. The loss stays TRL's."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import PrinterCallback
from trl import GRPOConfig

from grpo_api.spec import GRPORunSpec
from grpo_trainer.batches import Collector, GradedBatch, Values, equal_groups
from grpo_trainer.failures import RunFailure
from grpo_trainer.prompt_order import PromptOrder
from grpo_trainer.prompts import Prompts
from grpo_trainer.rewards.grader import Grader
from grpo_trainer.rollout import Engine
from grpo_trainer.stopping import RandomState
from grpo_trainer.trl_adapter.checkpoints import SavingTrainer
from grpo_trainer.trl_adapter.config import lora_config
from grpo_trainer.trl_adapter.engine import OwnEngine
from grpo_trainer.trl_adapter.packed import PackedTrainer
from grpo_trainer.trl_adapter.steps import Parts, StepEvents


class _BatchNumbers(torch.utils.data.Sampler[int]):
    """In place of each prompt, TRL's loader gives the number of its batch within the epoch."""

    def __init__(self, batches: int, repeats: int) -> None:
        self._batches, self._repeats = batches, repeats

    def __len__(self) -> int:
        return self._batches * self._repeats

    def __iter__(self) -> Iterator[int]:
        return (position // self._repeats for position in range(len(self)))


def _named(label: str) -> Callable[..., None]:
    """TRL names its reward metrics after the functions, which `_calculate_rewards` never calls."""

    def placeholder(**_: Any) -> None:
        raise NotImplementedError

    placeholder.__name__ = label
    return placeholder


class RunTrainer(SavingTrainer, PackedTrainer):
    def __init__(
        self,
        model_dir: Path,
        tokenizer: Any,
        config: GRPOConfig,
        spec: GRPORunSpec,
        parts: Parts,
        prompts: Prompts,
        grader: Grader,
    ) -> None:
        self._spec, self._parts, self._prompts = spec, parts, prompts
        self._state_at_start: RandomState | None = None
        per_step, self._cycle = (
            config.gradient_accumulation_steps,
            config.steps_per_generation * config.num_iterations,
        )
        per_batch = config.generation_batch_size // config.num_generations
        self._order = PromptOrder(len(prompts.kept), per_batch, config.seed, config.shuffle_dataset)
        try:
            super().__init__(
                model=str(model_dir),
                reward_funcs=[_named(reward.label) for reward in spec.rewards],
                args=config,
                train_dataset=datasets.Dataset.from_dict({"batch": range(self._order.batches_per_epoch)}),
                processing_class=tokenizer,
                peft_config=lora_config(spec.training.lora),
                callbacks=[
                    StepEvents(parts, math.lcm(self._cycle, per_step) // per_step, self._is_between_batches)
                ],
            )
        except (ValueError, ImportError, NotImplementedError) as error:
            raise RunFailure("InvalidSpec", f"The trainer cannot be set up: {error}") from error
        self.remove_callback(PrinterCallback)
        self._report_tokens()
        if spec.update.packed:
            self.pack(parts.ranks, spec.pass_tokens, spec.max_sequence_tokens)
        self._collector = Collector(
            spec,
            prompts,
            self._order,
            tokenizer,
            OwnEngine(self, spec),
            grader,
            parts.ranks,
            parts.reporter,
            parts.stopper,
            self._stop_if_asked,
        )

    def _report_tokens(self) -> None:
        stopper = self._parts.stopper
        self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: stopper.on_token())
        if self.use_vllm:
            engine = self.vllm_generation.llm.llm_engine
            step = engine.step

            def reporting_step() -> Any:
                stopper.on_token()
                return step()

            engine.step = reporting_step

    def sample_with(self, engine: Engine) -> None:
        """Uses a vLLM that TRL did not start."""
        self._collector.engine = engine
        self.use_vllm = True  # turns on the correction for the gap between vLLM's probabilities and ours

    def _generates_in_lockstep(self) -> bool:
        """Then each token is a collective, and a rank that left early would hang the others."""
        spec = self._spec
        if spec.engine == "Transformers":
            return spec.training.sharding == "ZeRO3"
        return spec.engine == "Colocated" and spec.rollout.tensor_parallel > 1

    def _is_between_batches(self) -> bool:
        return bool(self._step % self._cycle == 0)

    def _stop_if_asked(self) -> None:
        """Also where ranks wait for each other, with no time-out."""
        if self._parts.stopper.is_agreed() and self._state_at_start:
            self._state_at_start.restore()
            self._save_and_stop()

    def _get_train_sampler(self, dataset: Any = None) -> _BatchNumbers:
        return _BatchNumbers(self._order.batches_per_epoch, self.args.generation_batch_size * self._cycle)

    def _collect(self, index: int) -> GradedBatch:
        state, per_step = self.state, self.args.gradient_accumulation_steps
        number = int(state.epoch or 0) * self._order.batches_per_epoch + index
        left = (state.max_steps - state.global_step) * per_step - self._step % per_step
        extra = {
            "trainer_state": state,
            "log_extra": self._log_completion_extra,
            "log_metric": self._log_metric,
        }
        may_abandon = self._state_at_start is not None and not self._generates_in_lockstep()
        return self._collector.collect(
            number, state.global_step, extra, may_abandon=may_abandon, is_last=left <= self._cycle
        )

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """The batch is graded before TRL sees it, so that no pass is spent on what teaches nothing."""
        # A step that begins with a generation has changed nothing yet but the random state. So with that put
        # back, it can be given up for a checkpoint at any time before its first update.
        is_at_step_start = self._step % self.args.gradient_accumulation_steps == 0
        self._state_at_start = RandomState.capture() if is_at_step_start else None
        self._stop_if_asked()
        self._batch = batch = self._collect(inputs[0]["batch"])
        equal = equal_groups(batch.values, self.num_generations)
        self.is_idle = [equal[rollout.group] for rollout in batch.rollouts]
        # TRL sees only the prompts, so no column of the user's can mean something to it ("image").
        messages = {row: self._prompts.messages(row) for row in set(batch.rows)}
        scored = super()._generate_and_score_completions([{"prompt": messages[row]} for row in batch.rows])
        self._note(batch)
        return scored

    def _tokenize_prompts(self, prompts: Any) -> tuple[Any, None, dict[str, Any]]:
        return [rollout.prompt_ids for rollout in self._batch.rollouts], None, {}

    def _generate_single_turn(self, *_: Any) -> tuple[Any, Any]:
        rollouts = self._batch.rollouts
        logprobs = [rollout.logprobs for rollout in rollouts] if self.use_vllm else None
        return [list(rollout.completion_ids) for rollout in rollouts], logprobs

    def _as_tensor(self, values: Sequence[Values]) -> torch.Tensor:
        numbers = [[math.nan if value is None else value for value in row] for row in values]
        return torch.tensor(numbers, dtype=torch.float32, device=self.accelerator.device)

    def _calculate_rewards(self, *_: Any) -> torch.Tensor:
        return self._as_tensor(self._batch.values)

    def _note(self, batch: GradedBatch) -> None:
        metrics = self._metrics["train"]
        for name, value in batch.metrics.items():
            metrics[name].append(value)
        if len(batch.sampled_values) > len(batch.values):
            # The groups that were kept have middling rewards by choice, however good the model is.
            values_BR = self._as_tensor(batch.sampled_values)
            values_BR = values_BR[~values_BR.isnan().all(1)]
            metrics["reward"][-1] = (
                (values_BR * self.reward_weights.to(values_BR.device)).nansum(1).mean().item()
            )
            for name, mean in zip(self.reward_func_names, values_BR.nanmean(0).tolist(), strict=True):
                metrics[f"rewards/{name}/mean"][-1] = mean
        if journal := self._parts.journal:
            graded = [
                (
                    self._prompts.messages(row)[-1]["content"],
                    self.processing_class.decode(list(rollout.completion_ids), skip_special_tokens=True),
                    values,
                )
                for row, rollout, values in islice(
                    zip(batch.rows, batch.rollouts, batch.values, strict=False), 2
                )
            ]
            journal.sample(self.state.global_step + 1, self.state.max_steps, graded)
