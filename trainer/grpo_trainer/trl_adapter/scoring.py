"""TRL's GRPOTrainer, with its log-probabilities computed in packed passes that the ranks share."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import trl.kernels.chunked_logprob
import trl.trainer.utils
from trl import GRPOTrainer

from grpo_trainer.core.packing import Pass, Shape, plan_passes
from grpo_trainer.learner import attention
from grpo_trainer.learner.layout import lay_out
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.trl_adapter.rows import Row, batch_of, unpadded

logger = logging.getLogger(__name__)

# For a rank with nothing to do in a turn, which must still take part in every collective.
FILLER = Row(np.zeros(1, np.int32), np.zeros(1, np.int32))
_CPU_TILE = 1024, 1024


class ScoringTrainer(GRPOTrainer):  # type: ignore[misc]
    """TRL's own, until `pack` is called."""

    _budget: int | None = None
    _is_laid_out: bool | None = False
    """Whether a pass is one sequence, and not a padded batch. None until the model has been tried."""
    is_idle: Sequence[bool] = ()
    """For this rank's completions of the batch being scored: whether its group's rewards are equal."""

    def pack(self, ranks: Ranks, budget: int, longest: int, *, may_lay_out: bool = True) -> None:
        """`budget` is the tokens of one pass, and `longest` those of one sequence."""
        coupled = {
            "top_entropy_quantile": self.top_entropy_quantile < 1,
            "the entropy bonus": self._entropy_bonus_enabled,
            "the router's auxiliary loss": self.aux_loss_enabled,
            "vespo with several generations in a step": self.loss_type == "vespo"
            and self.args.steps_per_generation * self.num_iterations % self.args.gradient_accumulation_steps,
        }
        if cause := next((name for name, is_on in coupled.items() if is_on), None):
            logger.info("Updates are not packed: %s depends on the whole micro-batch", cause)
            return
        self._ranks, self._budget = ranks, budget
        if self.accelerator.device.type == "cpu":  # TRL's tile of logits is 512 MiB, far past any cache
            trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE, trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = (
                _CPU_TILE
            )
        if not may_lay_out:
            return
        models = [self.accelerator.unwrap_model(m) for m in (self.model, self.ref_model) if m is not None]
        models = [model.get_base_model() if hasattr(model, "peft_config") else model for model in models]
        if cause := attention.obstacle(models[0], longest):
            logger.info("Passes are padded, since %s", cause)
            return
        for model in models:
            attention.prepare(model)
        self._is_laid_out = None

    def _try_layout(self, model: Any) -> None:
        """A model can mix tokens outside its attention function, and would get a wrong gradient."""
        ids_BT = torch.arange(3, 51, device=self.accelerator.device).view(3, 16) % len(self._tokenizer)
        ids_BT[1, :8] = ids_BT[0, :8]
        was_training = model.training
        with torch.no_grad():
            model.eval()
            plain = super()._get_per_token_logps_and_entropies(model, ids_BT, torch.ones_like(ids_BT), 8)[0]
            packed = self._laid_out(model, ids_BT, torch.ones_like(ids_BT), 8)[0]
            model.train(was_training)
        tolerance = 0.25 if self.args.bf16 or self.args.fp16 else 1e-3
        self._is_laid_out = all(self._ranks.gather([bool((plain - packed).abs().mean() < tolerance)]))
        if not self._is_laid_out:
            logger.warning("Passes are padded, since the model gives other probabilities when packed")

    def _laid_out(
        self, model: Any, ids_BT: torch.Tensor, mask_BT: torch.Tensor, width: int
    ) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        prompts = unpadded(ids_BT[:, :-width], mask_BT[:, :-width])
        completions = unpadded(ids_BT[:, -width:], mask_BT[:, -width:])
        layout = lay_out(
            [(p.tolist(), c.tolist()) for p, c in zip(prompts, completions, strict=True)], ids_BT.device
        )
        with self.accelerator.autocast():
            output = model(
                **attention.inputs_of(layout), shift_labels=layout.labels_C[None], fused_lm_head=True
            )

        def spread(values_1C: torch.Tensor) -> torch.Tensor:
            return values_1C.new_zeros(len(ids_BT), width).masked_scatter(
                mask_BT[:, -width:].bool(), values_1C
            )

        return spread(output.log_probs), None if output.entropy is None else spread(output.entropy), None

    def _one_pass(self, model: Any, ids_BT: Any, mask_BT: Any, width: int, **options: Any) -> Any:
        if self._is_laid_out:
            return self._laid_out(model, ids_BT, mask_BT, width)
        return super()._get_per_token_logps_and_entropies(model, ids_BT, mask_BT, width, **options)

    def _plan(self, model: Any, rows: Sequence[Row]) -> list[list[Pass]]:
        assert self._budget
        if self._is_laid_out is None:
            self._try_layout(model)
        shapes = [
            Shape(row.prompt.tobytes() if self._is_laid_out else at, len(row.prompt), len(row.completion))
            for at, row in enumerate(rows)
        ]
        most = None if self._is_laid_out else self.args.per_device_train_batch_size
        return plan_passes(shapes, self._ranks.size, self._budget, most)

    def _scored(self, model: Any, rows: Sequence[Row]) -> list[np.ndarray]:
        """Every rank gives the same rows, scores its share, and gets the log-probabilities of all."""
        found = []
        for turn in self._plan(model, rows) if rows else ():
            mine = turn[self._ranks.rank]
            batch = batch_of([rows[at] for at in mine] or [FILLER], self.accelerator.device)
            ids, mask = (
                torch.cat([batch[f"prompt_{k}"], batch[f"completion_{k}"]], 1) for k in ("ids", "mask")
            )
            logps_BC = self._one_pass(model, ids, mask, batch["completion_ids"].shape[1])[0].cpu().numpy()
            found += [
                (at, logps[: len(rows[at].completion)]) for at, logps in zip(mine, logps_BC, strict=False)
            ]
        by_place = dict(self._ranks.gather(found))
        return [by_place[at] for at in range(len(rows))]

    def _get_per_token_logps_and_entropies(
        self, model: Any, ids_BT: Any, mask_BT: Any, width: int, batch_size: int | None = None, **options: Any
    ) -> Any:
        """TRL gives a `batch_size` when it scores a whole new batch, with no gradient."""
        if self._budget is None or batch_size is None:
            return self._one_pass(model, ids_BT, mask_BT, width, batch_size=batch_size, **options)
        pairs = zip(
            *(unpadded(ids_BT[:, part], mask_BT[:, part]) for part in (np.s_[:-width], np.s_[-width:])),
            strict=True,
        )
        own = [
            ((self._ranks.rank, at), Row(*pair))
            for at, pair in enumerate(pairs)
            if len(pair[1]) and (self.beta or not self.is_idle[at])
        ]
        wanted = dict(self._ranks.gather(own))
        found = zip(wanted, self._scored(model, list(wanted.values())), strict=True)
        # The comparison with the sampler's passes over NaN.
        result_BC = torch.zeros(len(ids_BT), width).masked_fill(mask_BT[:, -width:].bool().cpu(), math.nan)
        for (rank, at), logps in found:
            if rank == self._ranks.rank:
                result_BC[at, : len(logps)] = torch.from_numpy(logps)
        return result_BC.to(ids_BT.device), None, None

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        batch = super()._generate_and_score_completions(inputs)
        if self._budget:  # rounding can leave equal rewards a trace of an advantage
            batch["advantages"][torch.tensor(self.is_idle, device=batch["advantages"].device)] = 0
        return batch
