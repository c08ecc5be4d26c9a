"""Generates with a Transformers model. Unlike its `generate`, reads a prompt once for all its completions,
and drops a row when it ends."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

Choose = Callable[[torch.Tensor, list[int]], list[int]]
"""Takes logits, and the position of each row's completion. Gives each its next token."""


def decode(
    model: Any,
    prompts: Sequence[Sequence[int]],
    completions: Sequence[list[int]],
    *,
    limits: Sequence[int],
    stop_ids: Collection[int],
    choose: Choose,
) -> Iterator[int]:
    """Fills the empty `completions`, and yields the position of each as it ends. Call it with no gradient."""
    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
    width, device = max(map(len, distinct)), model.device
    ids_BT = torch.tensor([[0] * (width - len(p)) + list(p) for p in distinct], device=device)
    mask_BT = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in distinct], device=device)
    positions_BT = (mask_BT.cumsum(1) - 1).clamp(min=0)
    output = model(
        input_ids=ids_BT, attention_mask=mask_BT, position_ids=positions_BT, use_cache=True, logits_to_keep=1
    )
    live, rows = list(range(len(prompts))), [distinct[tuple(prompt)] for prompt in prompts]
    while True:
        going = []
        for at, row, token in zip(live, rows, choose(output.logits[rows, -1].float(), live), strict=True):
            completions[at].append(token)
            if token in stop_ids or len(completions[at]) >= limits[at]:
                yield at
            else:
                going.append((at, row))
        if not going:
            return
        live, rows = [at for at, _ in going], [row for _, row in going]
        if rows != list(range(len(mask_BT))):
            output.past_key_values.reorder_cache(torch.tensor(rows, device=device))
        mask_BT = torch.nn.functional.pad(mask_BT[rows], (0, 1), value=1)
        output = model(
            input_ids=torch.tensor([completions[at][-1:] for at in live], device=device),
            attention_mask=mask_BT,
            position_ids=mask_BT.sum(1, keepdim=True) - 1,
            past_key_values=output.past_key_values,
            use_cache=True,
        )
        rows = list(range(len(live)))
