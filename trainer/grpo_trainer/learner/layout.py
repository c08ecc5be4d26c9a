"""Lays completions out as one sequence: first each prompt, and then each completion."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Layout:
    """A segment is a prompt or a completion. Its keys are those of its prompt, and then its own."""

    ids_T: torch.Tensor
    positions_T: torch.Tensor
    labels_C: torch.Tensor
    """One for each of the last C positions, which are those of the completions."""
    key_index_K: torch.Tensor
    query_lengths: list[int]
    key_lengths: list[int]

    @cached_property
    def bounds(self) -> tuple[torch.Tensor, ...]:
        """Where the segments start among the queries and among the keys, as flash-attn takes it."""
        return tuple(
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.ids_T.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )


def lay_out(pairs: Sequence[tuple[Sequence[int], Sequence[int]]], device: torch.device) -> Layout:
    """Takes prompts with their completions, neither of them empty."""
    ids: list[int] = []
    positions: list[int] = []
    keys: list[list[range]] = []
    spans: dict[tuple[int, ...], range] = {(): range(0)}
    # The prompt's last token predicts the first of each completion, so it starts each of them.
    prefixes = [tuple(prompt[:-1]) for prompt, _ in pairs]
    for prefix in prefixes:
        if prefix not in spans:
            spans[prefix] = range(len(ids), len(ids) + len(prefix))
            keys.append([spans[prefix]])
            ids += prefix
            positions += range(len(prefix))
    for prefix, (prompt, completion) in zip(prefixes, pairs, strict=True):
        keys.append([spans[prefix], range(len(ids), len(ids) + len(completion))])
        ids += [prompt[-1], *completion[:-1]]
        positions += range(len(prefix), len(prefix) + len(completion))
    return Layout(
        ids_T=torch.tensor(ids, device=device),
        positions_T=torch.tensor(positions, device=device),
        labels_C=torch.tensor([token for _, completion in pairs for token in completion], device=device),
        key_index_K=torch.cat([torch.arange(s.start, s.stop) for each in keys for s in each]).to(device),
        query_lengths=[len(each[-1]) for each in keys],
        key_lengths=[sum(map(len, each)) for each in keys],
    )
