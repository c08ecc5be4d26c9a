"""TRL's GRPOTrainer, with our sampling, grading and saving in place of its own. The loss stays TRL's."""

import math
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from trl import GRPOConfig

from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.orchestrator.answers import Collector, GradedBatch, Values, equal_groups
from grpo_trainer.orchestrator.prompt_order import PromptOrder
from grpo_trainer.rewards.grader import Grader
from grpo_trainer.trl_adapter.policy import PolicyTrainer
from grpo_trainer.trl_adapter.steps import Parts


class RunTrainer(PolicyTrainer):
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
        per_batch = config.generation_batch_size // config.num_generations
        order = PromptOrder(len(prompts.kept), per_batch, config.seed, config.shuffle_dataset)
        labels = [reward.label for reward in spec.rewards]
        super().__init__(
            model_dir,
            tokenizer,
            config,
            spec,
            parts,
            labels=labels,
            batches_per_epoch=order.batches_per_epoch,
            text=tokenizer.decode,
        )
        self._prompts = prompts
        if spec.update.packed:
            self.pack(parts.ranks, spec.pass_tokens, spec.max_sequence_tokens)
        self._collector = Collector(spec, prompts, order, tokenizer, self._rounds, grader, parts.ranks)

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        """The batch is graded before TRL sees it, so that no pass is spent on what teaches nothing."""
        number, options = self._begin_batch(inputs)
        extra = {
            "trainer_state": self.state,
            "log_extra": self._log_completion_extra,
            "log_metric": self._log_metric,
        }
        self._batch = batch = self._collector.collect(number, self.state.global_step, extra, **options)
        self._check_sampler(batch.rollouts)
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
                    self._prompts.prompt(row).question,
                    self.processing_class.decode(list(rollout.completion_ids), skip_special_tokens=True),
                    dict(zip(self.reward_func_names, values, strict=True)),
                )
                for row, rollout, values in islice(
                    zip(batch.rows, batch.rollouts, batch.values, strict=False), 2
                )
            ]
            journal.sample(self.state.global_step + 1, self.state.max_steps, graded)
