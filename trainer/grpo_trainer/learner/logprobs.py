"""Runs token sequences through a model for their log-probabilities, without ever holding whole logits."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from grpo_trainer.core.batch import NO_LABEL, Sequences, TokenSequence
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner import attention
from grpo_trainer.learner.context import WHOLE, Split
from grpo_trainer.learner.layout import lay_out
from grpo_trainer.learner.network import Network
from grpo_trainer.learner.router import Choices, Routing, router_logits_of
from grpo_trainer.storage.weights import base_of

logger = logging.getLogger(__name__)


def unweighted(prompt: Any, completion: Any) -> TokenSequence:
    zeros = np.zeros(len(completion), np.float32)
    ids = (np.asarray(part, np.int32) for part in (prompt, completion))
    return TokenSequence(next(ids), next(ids), zeros, np.zeros(1, np.float32), zeros + math.nan)


FILLER = unweighted([0], [0])
"""For a rank with nothing to do in a micro-batch, which must still take part in every collective."""


@dataclass(frozen=True)
class Output:
    """B counts sequences, and C the tokens of the longest completion. Past a completion's end is 0."""

    logprobs_BC: torch.Tensor
    entropies_BC: torch.Tensor | None
    copies_T: torch.Tensor
    """For each token on this rank, the number of sequences that read it to predict another."""
    router_loss: torch.Tensor | None = None
    """TRL's, over this micro-batch."""
    routing: Routing | None = None


def stacked(rows: list[np.ndarray], device: Any, width: int = 0, side: Any = "right") -> torch.Tensor:
    """Pads rows with 0 to the longest, or to `width` if that is more."""
    rows_BT = pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True, padding_side=side)
    missing = max(width - rows_BT.shape[1], 0)
    return pad(rows_BT, (0, missing) if side == "right" else (missing, 0)).to(device)


@dataclass
class Forward:
    """A pass of the wrapped policy or a reference, with TRL's fused head. Under ZeRO-3 it is collective."""

    network: Network
    width_multiple: int = 1
    is_laid_out: bool = False
    """Whether a pass is one sequence with each prompt once, and not a padded batch."""
    split: Split = WHOLE
    """Ranks that share passes must be given the same sequences. Each gets the output of all tokens."""
    choices: Choices | None = None
    """Where the router's loss is over a whole update."""

    def __call__(self, model: Any, sequences: Sequences, *, with_router_loss: bool = False) -> Output:
        with self.network.accelerator.autocast():
            if self.is_laid_out:
                return self._laid_out(model, sequences)
            return self._padded(model, sequences, with_router_loss)

    def routed(self, sequences: Sequences) -> Output:
        """A pass of the policy, with its routing. Given no sequences, that counts nothing."""
        model = base_of(self.network.model)
        with router_logits_of(model) as logits:
            output = self(self.network.wrapped, sequences or [FILLER])
        return replace(output, routing=Routing.of(model, logits, output.copies_T * bool(sequences)))

    def of_each(self, model: Any, sequences: Sequences) -> list[np.ndarray]:
        """The log-probabilities of each completion. Given none, it still makes a pass."""
        return self._rows(self(model, sequences or [FILLER]), sequences)

    def of_micro_batch(self, sequences: Sequences) -> list[np.ndarray]:
        """The same under the policy, whose choices of experts are noted on the way."""
        if self.choices is None:
            return self.of_each(self.network.wrapped, sequences)
        output = self.routed(sequences)
        assert output.routing
        self.choices.note(sequences, output.routing)
        return self._rows(output, sequences)

    def _rows(self, output: Output, sequences: Sequences) -> list[np.ndarray]:
        logprobs_BC = output.logprobs_BC.float().cpu().numpy()
        self.network.on_pass()
        return [row[: len(each.completion_ids)] for each, row in zip(sequences, logprobs_BC, strict=False)]

    def _laid_out(self, model: Any, sequences: Sequences) -> Output:
        pairs = [(each.prompt_ids.tolist(), each.completion_ids.tolist()) for each in sequences]
        layout = lay_out(pairs, self.network.accelerator.device, self.split)
        output = model(
            **attention.inputs_of(layout), shift_labels=layout.own_labels[None], fused_lm_head=True
        )
        lengths = [len(completion) for _, completion in pairs]

        def by_sequence(values_1T: torch.Tensor) -> torch.Tensor:
            return pad_sequence(list(layout.of_completions(values_1T[0]).split(lengths)), batch_first=True)

        entropies_BC = None if output.entropy is None else by_sequence(output.entropy)
        return Output(by_sequence(output.log_probs), entropies_BC, layout.own_copies)

    def _padded(self, model: Any, sequences: Sequences, with_router_loss: bool) -> Output:
        def padded(rows: list[np.ndarray], side: str) -> tuple[torch.Tensor, torch.Tensor]:
            width = math.ceil(max(1, *map(len, rows)) / self.width_multiple) * self.width_multiple
            ids, mask = (
                stacked(each, self.network.accelerator.device, width, side).long()
                for each in (rows, list(map(np.ones_like, rows)))
            )
            return ids, mask

        prompts_BP, prompt_mask_BP = padded([each.prompt_ids for each in sequences], "left")
        completions_BC, mask_BC = padded([each.completion_ids for each in sequences], "right")
        labels_BC = completions_BC.masked_fill(mask_BC == 0, NO_LABEL)
        output = model(
            input_ids=torch.cat([prompts_BP, completions_BC], 1),
            attention_mask=torch.cat([prompt_mask_BP, mask_BC], 1),
            labels=pad(labels_BC, (prompts_BP.shape[1], 0), value=NO_LABEL),
            fused_lm_head=True,
            **({"output_router_logits": True} if with_router_loss else {}),
        )
        width = completions_BC.shape[1]
        entropies_BC = None if output.entropy is None else output.entropy[:, -width:]
        is_read_BT = torch.cat([prompt_mask_BP, pad(mask_BC[:, 1:], (0, 1))], 1)
        return Output(output.log_probs[:, -width:], entropies_BC, is_read_BT.flatten(), output.aux_loss)

    def try_layout(self) -> bool:
        """A model can mix tokens outside its attention function, and would then get a wrong gradient."""
        network, arguments = self.network, self.network.arguments
        ids_BT = np.arange(3, 51).reshape(3, 16) % network.model.config.get_text_config().vocab_size
        ids_BT[1, :8] = ids_BT[0, :8]
        sequences = [unweighted(ids[:8], ids[8:]) for ids in ids_BT]
        with network.evaluating():
            plain = np.stack(self.of_each(network.wrapped, sequences))
            self.is_laid_out = True
            packed = np.stack(self.of_each(network.wrapped, sequences))
        tolerance = 0.25 if arguments.bf16 or arguments.fp16 else 1e-3
        self.is_laid_out = all(network.ranks.gather([bool(np.abs(plain - packed).mean() < tolerance)]))
        cause = "the model gives other probabilities when packed"
        if not self.is_laid_out and self.split.size > 1:
            raise RunFailure("InvalidSpec", f"spec.training.contextParallel: {cause} and split. Set it to 1.")
        if not self.is_laid_out:
            logger.warning("Micro-batches are padded, since %s", cause)
        return self.is_laid_out
