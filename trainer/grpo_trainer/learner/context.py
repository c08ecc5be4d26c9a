"""Context parallelism: neighbouring ranks share a pass, and each takes every n-th of its tokens.

Only a layer that mixes tokens needs the others. Around it the ranks trade their tokens of all heads for all
tokens of some heads, as in DeepSpeed-Ulysses. Taking turns, and not stretches, gives each rank its share of
the completions, which alone go through the model's head.
"""

from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from grpo_trainer.runtime.ranks import Ranks

T = TypeVar("T")


class _Exchange(torch.autograd.Function):
    """Sends each rank its row. It is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, rows = group, rows.contiguous()
        dist.all_to_all_single(received := torch.empty_like(rows), rows, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _exchange(gradient, ctx.group), None


def _exchange(rows: torch.Tensor, group: Any) -> torch.Tensor:
    received: torch.Tensor = _Exchange.apply(rows, group)  # type: ignore[no-untyped-call]
    return received


@dataclass(frozen=True)
class Split:
    """This rank's place among those that share its passes. They all make each call that trades anything."""

    size: int = 1
    index: int = 0
    group: Any = None

    @classmethod
    def among(cls, ranks: Ranks, size: int) -> Self:
        """Every rank calls this."""
        return cls() if size == 1 else cls(size, ranks.rank % size, dist.new_subgroups(size)[0])

    def pooled(self, ranks: Ranks, own: list[T]) -> list[T]:
        """What the ranks that share passes have, joined in order of rank. Every rank calls this."""
        if self.size == 1:
            return own
        team = ranks.rank // self.size
        return ranks.exchange([own if rank // self.size == team else [] for rank in range(ranks.size)])

    def _in_turns(self, values: torch.Tensor, fill: float) -> torch.Tensor:
        """Gives the first dimension's entries to the ranks in turn: the result has a row for each rank."""
        if missing := -len(values) % self.size:
            values = torch.cat([values, values.new_full((missing, *values.shape[1:]), fill)])
        return torch.unflatten(values, 0, (-1, self.size)).transpose(0, 1)

    def own(self, values_T: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """This rank's tokens. So that all ranks have equally many, the last may be `fill`."""
        return self._in_turns(values_T, fill)[self.index].contiguous()

    def joined(self, own: torch.Tensor) -> torch.Tensor:
        """The inverse of `own`, with the filling. Each rank gets the sum of the gradients of its tokens."""
        if self.size == 1:
            return own
        return _exchange(own.expand(self.size, -1), self.group).T.flatten()

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, with no gradient."""
        total = values.detach().clone()
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total

    def by_heads(self, values: torch.Tensor, dims: tuple[int, int], tokens: int) -> torch.Tensor:
        """Trades this rank's tokens for its heads. `dims` are those of the tokens and of the heads."""
        if self.size == 1:
            return values
        sent = values.movedim(dims, (0, 1)).unflatten(1, (self.size, -1)).transpose(0, 1)
        return _exchange(sent, self.group).transpose(0, 1).flatten(0, 1)[:tokens].movedim((0, 1), dims)

    def by_tokens(self, values: torch.Tensor, dims: tuple[int, int]) -> torch.Tensor:
        """The inverse of `by_heads`."""
        if self.size == 1:
            return values
        sent = self._in_turns(values.movedim(dims, (0, 1)), 0)
        return _exchange(sent, self.group).transpose(0, 1).flatten(1, 2).movedim((0, 1), dims)


WHOLE = Split()
"""Of a rank that shares its passes with no other."""
