"""The objective of an SFTRun: the likelihood of the labelled tokens."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from transformers.trainer_pt_utils import LabelSmoother
from trl.models import get_act_offloading_ctx_manager
from trl.trainer.utils import add_fused_lm_head

from grpo_trainer.core.batch import Batch, Labelled, MicroBatch, Update
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner.network import Network
from grpo_trainer.learner.step_metrics import StepMetrics
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.weights import base_of


class SupervisedObjective:
    def adapt(self, model: Any, router_loss_weight: float) -> None:
        self._router_loss_weight = router_loss_weight
        add_fused_lm_head(base_of(model), outputs=("log_probs", "entropy", "is_top1"))

    def start(self, network: Network, checkpoint: Checkpoint | None) -> None:
        self._network, self._arguments, self._metrics = network, network.arguments, StepMetrics(network.ranks)
        self._offloading: AbstractContextManager[Any] = nullcontext()
        if self._arguments.activation_offloading:
            if self._arguments.use_cpu:
                raise RunFailure(
                    "InvalidSpec", "spec.trainerArgs.activation_offloading: it needs a GPU. Remove it."
                )
            self._offloading = get_act_offloading_ctx_manager(model=network.model)

    def score(self, batch: Batch[Labelled]) -> dict[str, float]:
        return {}

    def passes_of(self, update: Update[Labelled]) -> Sequence[MicroBatch[Labelled]]:
        return update.micro_batches

    def around_pass(self) -> AbstractContextManager[Any]:
        return self._offloading

    def loss(self, micro_batch: MicroBatch[Labelled]) -> torch.Tensor:
        network, arguments = self._network, self._arguments
        inputs = {
            name: value.to(network.accelerator.device, non_blocking=True) if torch.is_tensor(value) else value
            for name, value in micro_batch.inputs.tensors.items()
        }
        is_smoothed = arguments.label_smoothing_factor > 0 and arguments.loss_type == "nll"
        has_router = self._router_loss_weight != 0
        with torch.set_grad_enabled(not is_smoothed):
            output = network.wrapped(
                **inputs, fused_lm_head=True, **({"output_router_logits": True} if has_router else {})
            )
        if is_smoothed:
            total = self._smoothed(inputs)
        elif arguments.loss_type == "dft":  # each token counts by its own probability
            total = -(output.log_probs * output.log_probs.detach().exp()).sum()
        else:
            total = -output.log_probs.sum()
        loss: torch.Tensor = total * micro_batch.inputs.token_weight
        labelled = output.label_mask.sum()
        self._metrics.note("entropy", output.entropy.sum(), labelled)
        self._metrics.note("mean_token_accuracy", output.is_top1.sum(), labelled)
        if has_router:
            self._metrics.note("aux_loss", output.aux_loss)
            loss = loss + self._router_loss_weight * micro_batch.weight * output.aux_loss
        self._metrics.end_micro_batch()
        return loss

    def _smoothed(self, inputs: dict[str, Any]) -> Any:
        """Smoothing needs the whole logits, and so a pass of its own."""
        unlabelled = {name: value for name, value in inputs.items() if name != "labels"}
        output = self._network.wrapped(**unlabelled, use_cache=False)
        smoother = LabelSmoother(self._arguments.label_smoothing_factor)
        return smoother(output, inputs["labels"], shift_labels=True, num_items_in_batch=1)

    def finish_step(self, step: int) -> dict[str, float]:
        return self._metrics.take(by_micro_batch=True)

    def save(self, save: Save) -> None:
        """It has no state of its own."""
