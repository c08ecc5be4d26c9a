"""A step's metrics are means over its tokens, however it is packed."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from episodes.players import batches_of, lake_manifest, sequences_of
from grpo_api.validation import parse_run
from support.in_process import train_manifest
from support.local import metrics_of

MEANS = ("entropy", "kl", "clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")


def test_means_are_over_the_sampled_tokens_whatever_the_packing(tmp_path, player):
    spec = {"algorithm": {"beta": 0.1, "iterations": 2, "epsilon": 0.01}, "training": {"maxSteps": 2}}
    for tokens in (1, 10**5):
        train_manifest(
            tmp_path / str(tokens), document := lake_manifest(player, update={"maxTokens": tokens}, **spec)
        )
    apart, together = metrics_of(tmp_path / "1"), metrics_of(tmp_path / str(10**5))
    assert (apart[1]["update/passes"], together[1]["update/passes"]) == (8, 1)
    assert min(together[1]["kl"], together[1]["clip_ratio/region_mean"]) > 0
    assert [apart[1][name] for name in MEANS] == pytest.approx(
        [together[1][name] for name in MEANS], rel=2e-3
    )

    (batch,), model, entropies = (
        batches_of(tmp_path / "1").values(),
        AutoModelForCausalLM.from_pretrained(player),
        [],
    )
    for row in sequences_of(batch, parse_run(document, "").spec):
        logits = model(torch.tensor([row.prompt_ids + row.completion_ids])).logits[
            0, len(row.prompt_ids) - 1 : -1
        ]
        entropies += (
            torch.special.entr(logits.softmax(-1)).sum(-1)[torch.tensor(row.loss_mask).bool()].tolist()
        )
    assert apart[0]["entropy"] == pytest.approx(sum(entropies) / len(entropies), rel=1e-5)
