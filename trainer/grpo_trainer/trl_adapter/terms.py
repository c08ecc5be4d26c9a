"""Terms beside TRL's loss: verl's estimators of the KL divergence, and its entropy bonus."""

from collections.abc import Callable
from typing import Any

import torch

from grpo_trainer.trl_adapter.packed import BY_TOKENS_OF_BATCH, PackedTrainer
from grpo_trainer.trl_adapter.rows import Batch

# Each takes log p_ref - log p.
ESTIMATORS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "kl": lambda gap: -gap,
    "abs": torch.abs,
    "mse": lambda gap: gap.square() / 2,
    "low_var_kl": lambda gap: ((near := gap.clamp(-20, 20)).exp() - near - 1).clamp(-10, 10),
}


class TermsTrainer(PackedTrainer):
    beta: float
    kl_estimator: str | None = None
    entropy_bonus: float = 0.0
    """Unlike TRL's own, it is aggregated as the loss is, and so does not depend on the micro-batches."""

    def _get_per_token_logps_and_entropies(self, *arguments: Any, **options: Any) -> Any:
        self._forward = super()._get_per_token_logps_and_entropies(*arguments, **options)
        return self._forward

    def _aggregated(self, values_BC: torch.Tensor, mask_BC: torch.Tensor, inputs: Batch) -> torch.Tensor:
        """As TRL aggregates the loss of each token."""
        sums_B, total = (values_BC * mask_BC).sum(-1), (values_BC * mask_BC).sum()
        if self.loss_type in BY_TOKENS_OF_BATCH:
            tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
            whole = total * self.args.steps_per_generation / tokens
        elif self.loss_type == "bnpo":
            whole = total / mask_BC.sum().clamp(min=1)
        elif self.loss_type in ("grpo", "sapo"):
            whole = (sums_B / mask_BC.sum(-1).clamp(min=1)).mean()
        else:
            whole = sums_B.mean() / (self.max_completion_length if self.loss_type == "dr_grpo" else 1)
        result: torch.Tensor = whole / self.current_gradient_accumulation_steps
        return result

    def _compute_loss(self, model: Any, inputs: Batch) -> Any:
        beta = self.beta
        self.beta = 0.0 if self.kl_estimator else beta
        try:
            loss = super()._compute_loss(model, inputs)
        finally:
            self.beta = beta
        (logps_BC, entropies_BC, _), self._forward = self._forward, None
        mask_BC = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        if self.kl_estimator:
            kl_BC = ESTIMATORS[self.kl_estimator](inputs["ref_per_token_logps"] - logps_BC)
            loss = loss + beta * self._aggregated(kl_BC, mask_BC, inputs)
            total, count = self.accelerator.reduce(
                torch.stack([(kl_BC.detach() * mask_BC).sum(), mask_BC.sum()]), reduction="sum"
            )
            self._metrics["train"]["kl"].append(float(total / count.clamp(min=1)))
        if self.entropy_bonus:
            loss = loss - self.entropy_bonus * self._aggregated(entropies_BC, mask_BC, inputs)
        return loss
