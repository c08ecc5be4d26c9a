"""The auxiliary loss that spreads the tokens of a mixture of experts evenly.

It is Transformers' own: the number of experts, times the sum over experts of how often each is chosen times
its mean probability. Both means are over all layers and tokens. Only the probabilities have a gradient, so
once the choices have been counted the loss is a sum over tokens, which passes and ranks can share in any way.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from grpo_trainer.runtime.ranks import Ranks


def _linked(logits: torch.Tensor, router: torch.nn.Module, index: int) -> torch.Tensor:
    """Gives a gradient to logits that a reentrant checkpoint has computed without one.

    The loss is newer than every layer, so the backward pass reaches the stand-in before it runs the router
    again. The logits that the router then gives take over the stand-in's gradient.
    """
    stand_in = logits.detach().requires_grad_()

    def hand_over(module: Any, arguments: Any, output: Any) -> None:
        once.remove()
        again, gradient = output[index] if isinstance(output, tuple) else output, stand_in.grad
        if again.requires_grad and gradient is not None:
            again.register_hook(lambda own: own + gradient)

    once = router.register_forward_hook(hand_over)
    return stand_in


def _with_gradients(model: Any, logits: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    if not torch.is_grad_enabled() or all(each.requires_grad for each in logits):
        return logits
    recorders = (getattr(each, "can_record_outputs", {}).get("router_logits") for each in model.modules())
    recorder: Any = next(filter(None, recorders), None)
    routers = [
        module
        for name, module in model.named_modules()
        if type(module) is getattr(recorder, "target_class", None) and (recorder.layer_name or "") in name
    ]
    if len(routers) != len(logits):
        warnings.warn("The router's loss has no gradient under reentrant checkpointing", stacklevel=1)
        return logits
    pairs = zip(logits, routers, strict=True)
    return [each if each.requires_grad else _linked(each, router, recorder.index) for each, router in pairs]


@contextmanager
def router_logits_of(model: Any) -> Iterator[list[torch.Tensor]]:
    """Gives a list that a pass fills, layer by layer. Asking TRL's head would get only its own loss."""
    found: list[torch.Tensor] = []

    def ask(module: Any, arguments: Any, keywords: Any) -> Any:
        return arguments, keywords | {"output_router_logits": True}

    def keep(module: Any, arguments: Any, output: Any) -> None:
        logits = getattr(output, "router_logits", None) or ()
        found.extend(_with_gradients(model, logits) if model.is_gradient_checkpointing else logits)

    backbone = model.base_model
    with backbone.register_forward_pre_hook(ask, with_kwargs=True), backbone.register_forward_hook(keep):
        yield found


@dataclass(frozen=True)
class Routing:
    """Sums over the layers, and over this rank's tokens of a pass. E counts experts."""

    choices_E: torch.Tensor
    probabilities_E: torch.Tensor
    per_token: int
    """The experts that a token chooses."""

    @classmethod
    def of(cls, model: Any, logits: Sequence[torch.Tensor], copies_T: torch.Tensor) -> Self:
        """Each token counts `copies_T` times: 0 for padding, and more than 1 in a shared prompt."""
        per_token, copies_T = model.config.get_text_config().num_experts_per_tok, copies_T.flatten().float()
        choices_E = probabilities_E = copies_T.new_zeros(logits[0].shape[-1] if logits else 1)
        for layer in logits:
            probabilities_TE = layer.flatten(0, -2).softmax(-1, dtype=torch.float32)
            chosen = probabilities_TE.detach().topk(per_token).indices.flatten()
            choices_E = choices_E.index_add(0, chosen, copies_T.repeat_interleave(per_token))
            probabilities_E = probabilities_E + (probabilities_TE * copies_T[:, None]).sum(0)
        return cls(choices_E, probabilities_E, per_token)

    def loss(self, all_choices_E: torch.Tensor) -> torch.Tensor:
        """These tokens' part of the loss over all those that have made the given choices."""
        rows = (all_choices_E.sum() / self.per_token).clamp(min=1)
        return len(all_choices_E) * (all_choices_E / rows * self.probabilities_E / rows).sum()


class Choices:
    """How often the current weights choose each expert, by micro-batch. Any pass that reads them tells."""

    def __init__(self) -> None:
        # A micro-batch is known by its identity, which holding on to it keeps from being used again.
        self._known: dict[int, tuple[object, torch.Tensor]] = {}

    def __contains__(self, micro_batch: object) -> bool:
        return id(micro_batch) in self._known

    def note(self, micro_batch: object, routing: Routing) -> None:
        self._known[id(micro_batch)] = micro_batch, routing.choices_E

    def take(self, micro_batches: Sequence[object], ranks: Ranks) -> torch.Tensor:
        """The sum over these and those of the other ranks. All are forgotten, as the weights will move."""
        own_E = torch.stack([self._known[id(each)][1] for each in micro_batches]).double().sum(0)
        self._known = {}
        return torch.from_numpy(np.sum(ranks.gather([own_E.cpu().numpy()]), 0)).float().to(own_E.device)
