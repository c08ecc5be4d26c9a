"""The objective of an SFTRun: the likelihood of the labelled tokens."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from trl.models import get_act_offloading_ctx_manager
from trl.trainer.utils import add_fused_lm_head

from grpo_trainer import compat
from grpo_trainer.core.batch import Batch, Labelled, MicroBatch, Update, is_padding_free
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner import attention, examples
from grpo_trainer.learner.context import Split
from grpo_trainer.learner.logprobs import Forward
from grpo_trainer.learner.network import Network
from grpo_trainer.learner.packable import Packable
from grpo_trainer.learner.router import Routing, router_logits_of
from grpo_trainer.learner.smoothing import mean_logprob
from grpo_trainer.learner.step_metrics import StepMetrics
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.weights import base_of

logger = logging.getLogger(__name__)


def _converted(each: MicroBatch[Labelled], kind: type, convert: Callable[[Any], Any]) -> MicroBatch[Labelled]:
    tensors = {name: convert(it) if isinstance(it, kind) else it for name, it in each.inputs.tensors.items()}
    return replace(each, inputs=replace(each.inputs, tensors=tensors))


class SupervisedObjective:
    def __init__(self, context_parallel: int = 1) -> None:
        self._context_parallel, self._passes = context_parallel, 0

    def adapt(self, model: Any, router_loss_weight: float) -> None:
        self._router_loss_weight, self._packable = router_loss_weight, Packable.of(base_of(model))
        add_fused_lm_head(base_of(model), outputs=("log_probs", "entropy", "is_top1"))
        if not self._packable.obstacle:
            attention.prepare(base_of(model))

    def start(self, network: Network, checkpoint: Checkpoint | None) -> None:
        self._network, self._arguments, self._metrics = network, network.arguments, StepMetrics(network.ranks)
        self._offloading: AbstractContextManager[Any] = nullcontext()
        if self._arguments.use_cpu:
            compat.shrink_logit_tiles()
        self._choose_passes()
        if self._arguments.activation_offloading:
            if self._arguments.use_cpu:
                raise RunFailure(
                    "InvalidSpec", "spec.trainerArgs.activation_offloading: it needs a GPU. Remove it."
                )
            self._offloading = get_act_offloading_ctx_manager(model=network.model)

    def _choose_passes(self) -> None:
        arguments, ranks, packable = self._arguments, self._network.ranks, self._packable
        if refusal := packable.split_refusal(self._context_parallel, ranks.size, arguments.max_length):
            raise RunFailure("InvalidSpec", refusal)
        self._split = Split.among(ranks, self._context_parallel)
        is_packed = is_padding_free(arguments)
        may_lay_out = (is_packed or self._split.size > 1) and not packable.why_not(arguments.max_length)
        self._is_laid_out = may_lay_out and Forward(self._network, split=self._split).try_layout()
        is_trusted = packable.keeps_examples_apart and not may_lay_out
        self._unpacks = is_packed and not self._is_laid_out and not is_trusted
        if self._unpacks:
            logger.warning("Each packed example gets a padded row, or the model would let it see the others")

    def score(self, batch: Batch[Labelled]) -> dict[str, float]:
        return {}

    def passes_of(self, update: Update[Labelled]) -> Sequence[MicroBatch[Labelled]]:
        """Ranks that share passes go through the micro-batches of each of them in turn."""
        if self._split.size == 1:
            return update.micro_batches
        own = [_converted(each, torch.Tensor, torch.Tensor.numpy) for each in update.micro_batches]
        pooled = self._split.pooled(self._network.ranks, own)
        in_turn = (each for number in range(len(own)) for each in pooled[number :: len(own)])
        return [_converted(each, np.ndarray, torch.tensor) for each in in_turn]

    def around_pass(self) -> AbstractContextManager[Any]:
        return self._offloading

    def loss(self, micro_batch: MicroBatch[Labelled]) -> torch.Tensor:
        arguments = self._arguments
        smoothing = arguments.label_smoothing_factor if arguments.loss_type == "nll" else 0
        inputs, copies_T = self._inputs(micro_batch.inputs.tensors)
        model = base_of(self._network.model)
        with (
            compat.head_also_gives(mean_logprob) if smoothing else nullcontext(),
            router_logits_of(model) if self._router_loss_weight else nullcontext() as router_logits,
        ):
            output = self._network.wrapped(**inputs, fused_lm_head=True)
        if smoothing:
            total = -((1 - smoothing) * output.log_probs + smoothing * output.mean_logits).sum()
        elif arguments.loss_type == "dft":  # each token counts by its own probability
            total = -(output.log_probs * output.log_probs.detach().exp()).sum()
        else:
            total = -output.log_probs.sum()
        loss: torch.Tensor = total * micro_batch.inputs.token_weight
        labelled = output.label_mask.sum()
        self._metrics.note("entropy", output.entropy.sum(), labelled)
        self._metrics.note("mean_token_accuracy", output.is_top1.sum(), labelled)
        if router_logits is not None:  # as in TRL, it is over the micro-batch
            routing = Routing.of(model, router_logits, copies_T)
            router_loss = routing.loss(self._split.summed(routing.choices_E))
            self._metrics.note("aux_loss", router_loss * self._split.size)
            loss = loss + self._router_loss_weight * micro_batch.weight * router_loss
        self._passes += 1
        if self._passes % self._split.size == 0:  # each rank's micro-batch has had its turn
            self._metrics.end_micro_batch()
        return loss

    def _inputs(self, tensors: Mapping[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
        """Returns what the model takes on this rank, and for each of its tokens a 1, or a 0 for padding."""
        device = self._network.accelerator.device
        if self._is_laid_out:
            layout = examples.as_layout(tensors, device, self._split)
            return attention.inputs_of(layout) | {"shift_labels": layout.own_labels[None]}, layout.own_copies
        inputs = {
            name: value.to(device, non_blocking=True) if torch.is_tensor(value) else value
            for name, value in (examples.as_rows(tensors) if self._unpacks else tensors).items()
        }
        return inputs, inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))

    def finish_step(self, step: int) -> dict[str, float]:
        return self._metrics.take(by_micro_batch=True)

    def save(self, save: Save) -> None:
        """It has no state of its own."""
