"""TRL's GRPOTrainer, with its micro-batches dealt anew. The loss stays TRL's, and so does the gradient."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from grpo_trainer.trl_adapter.rows import Batch, Row, batch_of, rows_of
from grpo_trainer.trl_adapter.scoring import FILLER, ScoringTrainer

BY_TOKENS_OF_BATCH = ("cispo", "dapo", "vespo")
_EXTREMES = {"clip_ratio/low_min": min, "clip_ratio/high_max": max}


def _combined(seen: Sequence[tuple[str, float, int]]) -> dict[str, float]:
    """Takes each metric of each pass, with the tokens of that pass."""
    by_name = defaultdict(list)
    for name, value, tokens in seen:
        by_name[name].append((value, tokens))
    return {
        name: _EXTREMES[name](value for value, _ in pairs)
        if name in _EXTREMES
        else sum(value * tokens for value, tokens in pairs) / sum(tokens for _, tokens in pairs)
        for name, pairs in by_name.items()
    }


class PackedTrainer(ScoringTrainer):
    _current_train_step_time: float
    _pending: Sequence[Row] = ()
    """This rank's completions of the step so far that need a pass."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs if isinstance(inputs, dict) else super()._prepare_inputs(inputs)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        """The weights stand still within a step, so its micro-batches can all wait for the last."""
        if self._budget is None:
            return super().training_step(model, inputs, num_items_in_batch)
        began, loss = time.perf_counter(), torch.zeros((), device=self.args.device)
        model.train()
        rows = rows_of(self._prepare_inputs(inputs))
        needed = (row for row in rows if len(row.completion) and (self.beta or row.advantage))
        self._pending = [*self._pending, *needed]
        self._step += 1
        if self.accelerator.sync_gradients:
            size = self.args.per_device_train_batch_size
            loss = self._update(model, self._ranks.gather(self._pending), rows[0].values, size)
            self._pending = []
        self._current_train_step_time += time.perf_counter() - began
        if self.accelerator.sync_gradients:
            self._metrics["train"]["step_time"].append(self._current_train_step_time)
            self._current_train_step_time = 0.0
        return loss

    def _update(self, model: Any, rows: Sequence[Row], keys: Iterable[str], size: float) -> torch.Tensor:
        """`keys` are those of each row's values. `size` is the rows of a micro-batch, needed or not."""
        turns, loss = self._plan(model, rows), torch.zeros((), device=self.args.device)
        # A reference that finds the token far likelier would overflow the KL term, which no mask undoes.
        blanks = {key: np.full(1, -1e4 * key.startswith("ref_"), np.float32) for key in keys}
        filler = replace(FILLER, values=blanks)
        metrics, seen = self._metrics["train"], list[tuple[str, float, int]]()
        for turn in turns:
            mine = [rows[at] for at in turn[self._ranks.rank]]
            self._metrics["train"] = defaultdict(list)
            with self._accumulating(model, is_last=turn is turns[-1]):
                loss += Trainer.training_step(self, model, self._weighted(mine, filler, size))
            tokens = sum(len(row.completion) for row in mine)
            seen += [(name, value, tokens) for name, (value,) in self._metrics["train"].items() if mine]
        self._metrics["train"] = metrics
        for name, value in _combined(self._ranks.gather(seen)).items():
            metrics[name].append(value)
        whole = self._ranks.size * size * self.current_gradient_accumulation_steps
        metrics["update/trained_share"].append(len(rows) / whole)
        metrics["update/passes"].append(len(turns))
        return loss

    @contextlib.contextmanager
    def _accumulating(self, model: Any, *, is_last: bool) -> Iterator[None]:
        """DeepSpeed takes its step in the backward pass that is marked as the last."""
        self.accelerator.gradient_state._set_sync_gradients(is_last)
        with (
            contextlib.nullcontext()
            if is_last or self.is_deepspeed_enabled
            else self.accelerator.no_sync(model)
        ):
            yield

    def _weighted(self, rows: Sequence[Row], filler: Row, size: float) -> Batch:
        """A batch whose loss, times its `scale`, is what these rows added to TRL's micro-batches."""
        batch = batch_of(rows or [filler], self.accelerator.device)
        mask_BC = batch["completion_mask"] * batch.get("tool_mask", 1.0) * bool(rows)
        most, scale = 1.0, len(rows) / size
        if rows and self.loss_type in (*BY_TOKENS_OF_BATCH, "bnpo"):
            # These divide by a count of tokens that can differ by row. TRL multiplies each token's loss by
            # its mask. But for vespo, all else that it does with the mask is a mean within one row.
            counts = [
                max(r.micro_batch_tokens if self.loss_type == "bnpo" else r.batch_tokens, 1) for r in rows
            ]
            most = max(counts)
            weights_B1 = mask_BC.new_tensor([[most / count] for count in counts])
            mask_BC = mask_BC * weights_B1
            scale = float(mask_BC.sum().clamp(min=1)) / most if self.loss_type == "bnpo" else 1
        return batch | {"tool_mask": mask_BC, "num_items_in_batch": mask_BC.new_tensor(most), "scale": scale}

    def compute_loss(self, model: Any, inputs: Batch, **options: Any) -> Any:
        if "scale" not in inputs:
            return super().compute_loss(model, inputs, **options)
        # TRL gathers its metrics as if all ranks had as many rows. They stay local until the step is done.
        self.accelerator.gather = self.accelerator.reduce = lambda tensor, **_: tensor
        try:
            return super().compute_loss(model, inputs, **options) * inputs["scale"]
        finally:
            del self.accelerator.gather, self.accelerator.reduce
