"""The objective of a GRPORun: it scores each new batch, and gives the loss of each micro-batch."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from peft import PeftModel
from trl.trainer.utils import add_fused_lm_head

from grpo_trainer import compat
from grpo_trainer.core.batch import Batch, MicroBatch, Sequences, Update
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.packing import Packing
from grpo_trainer.learner import attention
from grpo_trainer.learner.context import Split
from grpo_trainer.learner.correction import Correction
from grpo_trainer.learner.entropy_bonus import EntropyBonus
from grpo_trainer.learner.logprobs import FILLER, Forward, Output, stacked, unweighted
from grpo_trainer.learner.loss import Tokens, Watched, sequence_mean, token_losses
from grpo_trainer.learner.loss_config import LossConfig
from grpo_trainer.learner.network import Network
from grpo_trainer.learner.packable import Packable
from grpo_trainer.learner.reference import Reference
from grpo_trainer.learner.router import Choices
from grpo_trainer.learner.step_metrics import StepMetrics
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.weights import base_of

logger = logging.getLogger(__name__)

_BONUS_ENTROPY = "bonus_entropy"


def _logits_in_float32(head: Any, inputs: tuple[torch.Tensor], _: torch.Tensor) -> torch.Tensor:
    bias = None if head.bias is None else head.bias.float()
    with torch.autocast(head.weight.device.type, enabled=False):
        return torch.nn.functional.linear(inputs[0].float(), head.weight.float(), bias)


class PolicyObjective:
    packing: Packing | None
    """Known once it has started. With None, micro-batches must be TRL's own."""

    def __init__(self, config: LossConfig, load_reference: Callable[[], Any]) -> None:
        self._config, self._load_reference = config, load_reference

    def adapt(self, model: Any, router_loss_weight: float) -> None:
        config, self._router_loss_weight = self._config, router_loss_weight
        cause, self._packable = config.coupling, Packable.of(base_of(model))
        if cause and config.is_packed:
            logger.info("Updates are not packed: %s depends on the whole micro-batch", cause)
        self._is_planned = cause is None and (config.is_packed or not config.has_fixed_micro_batches)
        self._may_lay_out = self._is_planned and config.is_packed
        if self._may_lay_out and (obstacle := self._packable.why_not(config.longest_sequence)):
            logger.info("Micro-batches are padded, since %s", obstacle)
            self._may_lay_out = False
        self._add_head(base_of(model), "log_probs", "entropy")
        if config.cast_lm_head_to_fp32:  # the loss reads the head's weights, and a sampler calls it
            model.get_output_embeddings().register_forward_hook(_logits_in_float32)

    def _add_head(self, model: Any, *outputs: str) -> Any:
        config = self._config
        add_fused_lm_head(model, config.temperature, config.cast_lm_head_to_fp32, outputs)
        if self._may_lay_out:
            attention.prepare(model)
        return model

    def start(self, network: Network, checkpoint: Checkpoint | None) -> None:
        config, self._network = self._config, network
        if network.accelerator.device.type == "cpu":
            compat.shrink_logit_tiles()
        ranks, sharing = network.ranks, config.context_parallel
        if refusal := self._packable.split_refusal(sharing, ranks.size, config.longest_sequence):
            raise RunFailure("InvalidSpec", refusal)
        choices = Choices() if self._router_loss_weight and self._is_planned else None
        split = Split.among(ranks, sharing)
        self._forward = Forward(network, config.pad_to_multiple_of or 1, split=split, choices=choices)
        self._metrics = StepMetrics(ranks)
        self._bonus = EntropyBonus(config, checkpoint.path if checkpoint else None)
        self._correction = Correction(self._forward, config, config.sampler) if config.sampler else None
        self._reference = None
        if config.beta:
            has_adapters = isinstance(network.model, PeftModel)
            model = None if has_adapters else self._add_head(self._load_reference(), "log_probs")
            self._reference = Reference(network, model, config, checkpoint)
        if self._may_lay_out:
            self._forward.try_layout()
        packing = Packing(
            max_tokens=config.pass_tokens * sharing,
            shares_prompts=self._forward.is_laid_out,
            max_padded_rows=network.arguments.per_device_train_batch_size,
            needs_all=bool(config.beta) or config.has_entropy_bonus or choices is not None,
            ranks_per_pass=sharing,
        )
        self.packing = packing if self._is_planned else None

    def score(self, batch: Batch[Sequences]) -> dict[str, float]:
        with self._network.evaluating():
            if self._correction:
                self._correction.check(batch.probes)
            for sequences in (each.inputs for each in batch.new_micro_batches):
                if self._config.needs_old_logprobs:
                    found = self._forward.of_micro_batch(sequences)
                    for sequence, logprobs_C in zip(sequences, found, strict=True):
                        sequence.scores.old_logprobs_C = logprobs_C
                if self._reference:
                    with self._reference.in_use() as model:
                        found = self._forward.of_each(model, sequences)
                    for sequence, logprobs_C in zip(sequences, found, strict=True):
                        sequence.scores.reference_logprobs_C = logprobs_C
            return self._correction.weigh(batch.new_micro_batches) if self._correction else {}

    def logprobs_of(self, ids: Sequence[int]) -> list[float]:
        """Scores each token but the first, at a temperature of 1. It is a collective call."""
        model, in_float32 = base_of(self._network.model), self._config.cast_lm_head_to_fp32
        with self._network.evaluating(), compat.head_at_temperature(model, 1.0, in_float32=in_float32):
            (logprobs_C,) = self._forward.of_each(self._network.wrapped, [unweighted(ids[:1], ids[1:])])
        return [float(value) for value in logprobs_C]

    def passes_of(self, update: Update[Sequences]) -> Sequence[MicroBatch[Sequences]]:
        """The router's loss needs the whole update's choices of experts, which scoring may have counted."""
        if (choices := self._forward.choices) is not None:
            own = [each.inputs for each in update.micro_batches]
            with self._network.evaluating():
                for sequences in own:
                    if sequences not in choices:
                        self._forward.of_micro_batch(sequences)
            self._choices_E = choices.take(own, self._network.ranks)
        return update.micro_batches

    def around_pass(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def loss(self, micro_batch: MicroBatch[Sequences]) -> torch.Tensor:
        sequences, has_router = micro_batch.inputs, self._router_loss_weight != 0
        if self._forward.choices is None:
            output = self._forward(self._network.wrapped, sequences or [FILLER], with_router_loss=has_router)
        else:
            output = self._forward.routed(sequences)
        loss = self._loss_of(micro_batch, output) if sequences else output.logprobs_BC.sum() * 0
        loss = loss / self._forward.split.size  # each rank that shares the pass has worked out all of it
        if routing := output.routing:
            own = routing.loss(self._choices_E)
            self._metrics.note("aux_loss", own, 0)  # with no count, the step's is the sum
            loss = loss + self._router_loss_weight * own
        self._metrics.end_micro_batch()
        return loss

    def _loss_of(self, micro_batch: MicroBatch[Sequences], output: Output) -> torch.Tensor:
        config, entropies_BC = self._config, output.entropies_BC
        assert entropies_BC is not None
        tokens, weights_BC = _tokens(micro_batch.inputs, output.logprobs_BC)
        is_chosen_BC = self._most_uncertain(entropies_BC, tokens.mask_BC)
        losses_BC, watched = token_losses(tokens, config, is_chosen_BC)
        loss = (losses_BC * weights_BC).sum()
        self._note(watched | {"entropy": entropies_BC}, tokens.mask_BC)
        if config.has_entropy_bonus and config.has_fixed_micro_batches:
            counted_BC = tokens.mask_BC if is_chosen_BC is None else tokens.mask_BC * is_chosen_BC
            total, count = (entropies_BC * counted_BC).sum(), counted_BC.sum()
            self._metrics.note(_BONUS_ENTROPY, total, count)
            # TRL logs a loss that is a mean over a batch's tokens as a part of the step's, and others whole.
            is_part = config.loss in ("cispo", "dapo", "vespo")
            self._metrics.note(
                "policy_loss", loss * self._network.ranks.size if is_part else loss / micro_batch.weight
            )
            loss = loss - self._bonus.weight * micro_batch.weight * total / count.clamp(min=1)
        elif config.has_entropy_bonus:
            loss = loss - self._bonus.weight * (entropies_BC * weights_BC).sum()
        if output.router_loss is not None:
            self._metrics.note("aux_loss", output.router_loss)
            loss = loss + self._router_loss_weight * micro_batch.weight * output.router_loss
        return loss

    def _most_uncertain(self, entropies_BC: torch.Tensor, mask_BC: torch.Tensor) -> torch.Tensor | None:
        """The tokens that `top_entropy_quantile` keeps, among those of this micro-batch on all ranks."""
        if (share := self._config.top_entropy_quantile) >= 1:
            return None
        own_N = entropies_BC.detach()[mask_BC.bool()].float().cpu().numpy()
        all_N = torch.from_numpy(np.concatenate(self._network.ranks.gather([own_N])))
        return entropies_BC >= (float(all_N.quantile(1 - share)) if len(all_N) else torch.inf)

    def _note(self, watched: Watched, mask_BC: torch.Tensor) -> None:
        for name, values_BC in watched.items():
            if values_BC.shape[1] == 1 < mask_BC.shape[1]:  # one for each sequence
                self._metrics.note(name, values_BC.sum(), len(values_BC))
            else:
                self._metrics.note(name, (values_BC * mask_BC).sum(), mask_BC.sum())
        if "clip_ratio/low_mean" in watched:
            low_B1, high_B1 = (
                sequence_mean(watched[f"clip_ratio/{end}_mean"], mask_BC) for end in ("low", "high")
            )
            is_empty_B1 = mask_BC.sum(1, keepdim=True) == 0
            self._metrics.note("clip_ratio/low_min", low_B1.masked_fill(is_empty_B1, low_B1.max()).min())
            self._metrics.note("clip_ratio/high_max", high_B1.max())

    def finish_step(self, step: int) -> dict[str, float]:
        metrics = self._metrics.take(by_micro_batch=self.packing is None, always_pooled=[_BONUS_ENTROPY])
        if _BONUS_ENTROPY in metrics:
            self._bonus.steer(metrics.pop(_BONUS_ENTROPY))
            metrics["entropy_coef"] = self._bonus.coefficient
        if self._reference:
            self._reference.follow(step)
        return metrics

    def save(self, save: Save) -> None:
        if self._reference:
            self._reference.save(save)
        if self._network.ranks.rank == 0:
            self._bonus.save(save.folder)


def _tokens(sequences: Sequences, logprobs_BC: torch.Tensor) -> tuple[Tokens, torch.Tensor]:
    """Returns what the loss reads, and each token's weight in it."""
    device, width = logprobs_BC.device, logprobs_BC.shape[1]

    def scored(rows: list[np.ndarray | None]) -> torch.Tensor | None:
        return None if rows[0] is None else stacked([row for row in rows if row is not None], device, width)

    weights_BC = stacked([each.loss_weights_C for each in sequences], device, width)
    advantages = [each.advantages for each in sequences]
    if any(len(own) > 1 for own in advantages):
        advantages = [np.broadcast_to(each.advantages, len(each.completion_ids)).copy() for each in sequences]
    advantages_BC = stacked(advantages, device, 1 if max(map(len, advantages)) <= 1 else width)
    old_BC = scored([each.scores.old_logprobs_C for each in sequences])
    old_BC = logprobs_BC.detach() if old_BC is None else old_BC
    sampler_BC = scored([each.scores.sampler_logprobs_C for each in sequences])
    tokens = Tokens(
        logprobs_BC=logprobs_BC,
        mask_BC=(weights_BC > 0).float(),
        advantages_BC=advantages_BC,
        old_logprobs_BC=old_BC,
        sampler_logprobs_BC=old_BC if sampler_BC is None else sampler_BC,
        reference_logprobs_BC=scored([each.scores.reference_logprobs_C for each in sequences]),
        importance_BC=scored([each.scores.importance_C for each in sequences]),
    )
    return tokens, weights_BC
