"""Rearranges a micro-batch of an SFTRun, which TRL's collator gives as padded rows or as one packed row."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from grpo_trainer.core.batch import NO_LABEL
from grpo_trainer.learner.context import Split
from grpo_trainer.learner.layout import Layout


def is_packed(tensors: Mapping[str, Any]) -> bool:
    return "attention_mask" not in tensors


def _examples(tensors: Mapping[str, Any], name: str) -> list[torch.Tensor]:
    if is_packed(tensors):
        return list(tensors[name][0].split(tensors["cu_seq_lens_q"].diff().tolist()))
    return [row[:size] for row, size in zip(tensors[name], tensors["attention_mask"].sum(1), strict=True)]


def as_layout(tensors: Mapping[str, Any], device: torch.device, split: Split) -> Layout:
    ids = _examples(tensors, "input_ids")
    labels = [pad(each[1:], (0, 1), value=NO_LABEL) for each in _examples(tensors, "labels")]
    return Layout(
        ids_T=torch.cat(ids).to(device),
        positions_T=torch.cat([torch.arange(len(each)) for each in ids]).to(device),
        labels_C=torch.cat(labels).to(device),
        query_lengths=list(map(len, ids)),
        prompts=[None for _ in ids],
        split=split,
    )


def as_rows(tensors: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """A padded row for each example."""
    ids = _examples(tensors, "input_ids")
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "labels": pad_sequence(_examples(tensors, "labels"), batch_first=True, padding_value=NO_LABEL),
    }
