"""TRL's padded batches as single completions, which can change rank and micro-batch, and back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import pad

Batch = dict[str, Any]
_PER_TOKEN = (
    "old_per_token_logps",
    "ref_per_token_logps",
    "sampling_per_token_logps",
    "importance_sampling_ratio",
    "tool_mask",
)


@dataclass(frozen=True)
class Row:
    """In NumPy, which ranks can send each other."""

    prompt: np.ndarray
    completion: np.ndarray
    values: dict[str, np.ndarray] = field(default_factory=dict)
    """By TRL's key: one for each token, or one for the whole completion."""
    advantage: float = 0.0
    batch_tokens: int = 0
    """Tokens in the loss, of the whole batch that it was generated in."""
    micro_batch_tokens: float = 0
    """The same, of the micro-batch that TRL put it in."""


def unpadded(ids_BT: torch.Tensor, mask_BT: torch.Tensor) -> list[np.ndarray]:
    masks = mask_BT.bool().cpu().numpy()
    return [ids[mask] for ids, mask in zip(ids_BT.int().cpu().numpy(), masks, strict=True)]


def rows_of(batch: Batch) -> list[Row]:
    """Takes one of TRL's micro-batches. A completion that it has masked whole is empty."""
    values = {key: batch[key].float().cpu().numpy() for key in _PER_TOKEN if key in batch}
    totals = (
        int(batch["num_items_in_batch"]),
        int((batch["completion_mask"] * batch.get("tool_mask", 1)).sum()),
    )
    parts = zip(
        unpadded(batch["prompt_ids"], batch["prompt_mask"]),
        unpadded(batch["completion_ids"], batch["completion_mask"]),
        batch["advantages"].tolist(),
        strict=True,
    )
    return [
        Row(prompt, completion, {k: v[at, : len(completion)] for k, v in values.items()}, advantage, *totals)
        for at, (prompt, completion, advantage) in enumerate(parts)
    ]


def batch_of(rows: Sequence[Row], device: torch.device) -> Batch:
    def padded(arrays: list[np.ndarray], side: str = "right") -> torch.Tensor:
        result: torch.Tensor = pad(list(map(torch.from_numpy, arrays)), padding_side=side).to(device)
        return result

    return {
        "prompt_ids": padded([row.prompt for row in rows], "left").long(),
        "prompt_mask": padded([np.ones_like(row.prompt) for row in rows], "left"),
        "completion_ids": padded([row.completion for row in rows]).long(),
        "completion_mask": padded([np.ones_like(row.completion) for row in rows]),
        "advantages": torch.tensor([row.advantage for row in rows], device=device),
        **{key: padded([row.values[key] for row in rows]) for key in rows[0].values},
    }
