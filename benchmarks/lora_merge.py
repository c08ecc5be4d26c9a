"""Measures how much of a small LoRA update is left once it is merged into bfloat16.

python benchmarks/lora_merge.py [MODEL]
"""

import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_trainer.storage.weights import on_device

LEARNING_RATE = 1e-6
REPORTED_STEPS = (1, 10)
QUESTIONS = [
    "Why is the sky blue?",
    "What is 17 times 6?",
    "Write a function that reverses a list.",
    "How is bread made?",
]


def logprobs(model: Any, ids_BT: torch.Tensor, width: int) -> torch.Tensor:
    logits_BCV = model(ids_BT, logits_to_keep=width + 1).logits[:, :-1].float()
    return logits_BCV.log_softmax(-1).gather(2, ids_BT[:, -width:, None])[..., 0]


def share(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The slope of one change against the other: 1 if all of it is there."""
    return float((found * wanted).sum() / wanted.square().sum())


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", width: int = 32) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(name)
    # Both hold numbers of bfloat16 and compute in float32, so that only the weights' rounding shows.
    probe, base = (AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16").float() for _ in range(2))
    start = {key: value.detach().clone() for key, value in base.named_parameters()}
    prompts = torch.tensor([tokenizer(f"{question} Answer:").input_ids[:6] for question in QUESTIONS])
    ids = base.generate(prompts, do_sample=True, min_new_tokens=width, max_new_tokens=width)
    advantages = torch.tensor([1.0, -1.0, 1.0, -1.0])[:, None]
    policy = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimiser = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, weight_decay=0)

    @torch.no_grad()
    def scored(weights: dict[str, torch.Tensor]) -> torch.Tensor:
        probe.load_state_dict(weights, strict=False)
        return logprobs(probe, ids, width)

    before = scored(start)
    with torch.no_grad():
        coarse = logprobs(AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16"), ids, width)
    print(f"Computing in bfloat16 moves a log-probability by {(coarse - before).abs().mean():.4f}.")
    print("steps  change  rounding  kept in weights  kept in log-probabilities  error")
    for step in range(1, max(REPORTED_STEPS) + 1):
        (-advantages * logprobs(policy, ids, width)).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        if step not in REPORTED_STEPS:
            continue
        exact = dict(on_device(policy, torch.float32))
        update = torch.cat([(exact[key] - start[key]).flatten() for key in start])
        change = scored(exact) - before
        nearest = {key: value.bfloat16() for key, value in exact.items()}
        for label, weights in (("nearest", nearest), ("ours", dict(on_device(policy, torch.bfloat16)))):
            kept = torch.cat([(weights[key] - start[key]).flatten() for key in start])
            found = scored(weights) - before
            print(
                f"{step:5}  {change.abs().mean():6.4f}  {label:8}  {share(kept, update):15.1%}  "
                f"{share(found, change):25.1%}  {(found - change).abs().mean():.4f}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:2])
