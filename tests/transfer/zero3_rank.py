"""A rank of torchrun. It publishes two versions of each model, once whole and once sharded by ZeRO-3."""

import os
import sys
from pathlib import Path

import deepspeed
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from grpo_trainer.transfer.source import WeightSource
from transfer.link import linked, nudge

ZERO3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}


def follow(root, name, *, with_lora):
    torch.manual_seed(0)
    model, is_first = AutoModelForCausalLM.from_pretrained(root / "start"), os.environ["RANK"] == "0"
    if with_lora:
        model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    if name == "sharded":
        deepspeed.zero.Init(module=model, config_dict_or_path=ZERO3, dtype=torch.float32)
        assert all(parameter.numel() == 0 for parameter in model.parameters())
    source = WeightSource(model, torch.bfloat16, root / "source" if is_first else None, root / "start")
    with linked(source) as link:
        mirror = link.mirror(root / name)
        for version in range(2):
            with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
                nudge(model)
            sent = source.publish(version)
            if is_first:
                link.pull(mirror)
            assert sent == link.sent_bytes


if __name__ == "__main__":
    deepspeed.init_distributed("gloo")
    for name in ("whole", "sharded"):
        follow(Path(sys.argv[1], "experts"), name, with_lora=False)
        follow(Path(sys.argv[1], "tied"), name, with_lora=True)
