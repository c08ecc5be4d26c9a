"""Lays a micro-batch out as one sequence: first each prompt, and then each completion."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch.nn.functional import pad

from grpo_trainer.core.batch import NO_LABEL
from grpo_trainer.learner.context import WHOLE, Split

KEYWORD = "grpo_layout"
"""The argument under which a model hands a layout on to its layers."""


@dataclass(frozen=True)
class Layout:
    """A segment is a prompt or a completion. Its keys are those of its prompt, and then its own."""

    ids_T: torch.Tensor
    positions_T: torch.Tensor
    labels_C: torch.Tensor
    """One for each of the last C positions, which are those of the completions."""
    query_lengths: list[int]
    prompts: list[int | None]
    """For each segment, the earlier one that it continues."""
    split: Split = WHOLE

    @cached_property
    def key_lengths(self) -> list[int]:
        lengths = self.query_lengths
        return [
            own + (0 if at is None else lengths[at]) for own, at in zip(lengths, self.prompts, strict=True)
        ]

    @cached_property
    def key_index_K(self) -> torch.Tensor:
        spans = torch.arange(len(self.ids_T)).split(self.query_lengths)
        read = [
            spans[at] for own, prompt in enumerate(self.prompts) for at in (prompt, own) if at is not None
        ]
        return torch.cat(read).to(self.ids_T.device)

    @cached_property
    def bounds(self) -> tuple[torch.Tensor, ...]:
        """Where the segments start among the queries and among the keys, as flash-attn takes it."""
        return tuple(
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=self.ids_T.device)
            for lengths in (self.query_lengths, self.key_lengths)
        )

    @cached_property
    def own_labels(self) -> torch.Tensor:
        """Those of this rank's last tokens, which go through the head. All ranks have equally many."""
        unlabelled = (len(self.ids_T) - len(self.labels_C)) % self.split.size
        return self.split.own(pad(self.labels_C, (unlabelled, 0), value=NO_LABEL), NO_LABEL)

    def of_completions(self, own_values: torch.Tensor) -> torch.Tensor:
        """Takes a value for each of `own_labels` on each rank, and returns one for each of `labels_C`."""
        unlabelled = (len(self.ids_T) - len(self.labels_C)) % self.split.size
        return self.split.joined(own_values)[unlabelled : unlabelled + len(self.labels_C)]

    @property
    def own_copies(self) -> torch.Tensor:
        """For each of this rank's tokens, the number of sequences that it stands for."""
        readers = Counter(self.prompts)
        copies = torch.tensor([readers[at] or 1 for at in range(len(self.prompts))])
        return self.split.own(copies.repeat_interleave(torch.tensor(self.query_lengths))).to(
            self.ids_T.device
        )


def lay_out(
    pairs: Sequence[tuple[Sequence[int], Sequence[int]]], device: torch.device, split: Split = WHOLE
) -> Layout:
    """Takes prompts with their completions, neither of them empty."""
    # The prompt's last token predicts the first of each completion, so it starts each of them.
    prefixes = [tuple(prompt[:-1]) for prompt, _ in pairs]
    places = {prefix: at for at, prefix in enumerate(dict.fromkeys(filter(None, prefixes)))}
    ids = [token for prefix in places for token in prefix]
    positions = [position for prefix in places for position in range(len(prefix))]
    for prefix, (prompt, completion) in zip(prefixes, pairs, strict=True):
        ids += [prompt[-1], *completion[:-1]]
        positions += range(len(prefix), len(prefix) + len(completion))
    return Layout(
        ids_T=torch.tensor(ids, device=device),
        positions_T=torch.tensor(positions, device=device),
        labels_C=torch.tensor([token for _, completion in pairs for token in completion], device=device),
        query_lengths=[*map(len, places), *(len(completion) for _, completion in pairs)],
        prompts=[*(None for _ in places), *map(places.get, prefixes)],
        split=split,
    )
