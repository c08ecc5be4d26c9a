"""Trains with us and then with stock TRL, on the same completions. As a script, it is a rank of torchrun."""

import gc
import json
import os
import sys
from pathlib import Path

import datasets
import torch
from peft import PeftModel
from transformers import AutoTokenizer
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from trl import GRPOConfig, GRPOTrainer

from grpo_api.validation import parse_run
from grpo_trainer.learner.config import deepspeed_config, lora_config
from grpo_trainer.storage.shards import gathered
from support.in_process import train_manifest
from support.local import metrics_of, weights_of
from support.own_rewards import letters
from support.runs import merged, tiny_manifest

# Of unlike lengths. The rewards of a group that is not `useful` are equal.
ROWS = [{"prompt": "Say " + "more " * (n % 7) + str(n), "useful": n % 3 > 0} for n in range(48)]


class Replaying(GRPOTrainer):
    seen: list
    """The prompts and the completions of each of our batches."""

    def _generate(self, prompts):
        assert prompts == self.seen[0][0]
        return super()._generate(prompts)

    def _generate_single_turn(self, *_):
        return self.seen.pop(0)[1], None


def train_recorded(folder, model_dir, spec, rows=ROWS):
    """Trains in `folder / "ours"`. Returns the manifest, and the file that holds each batch."""
    folder.mkdir(exist_ok=True)
    data = folder / f"rows-{os.environ.get('RANK')}" / "rows.jsonl"
    data.parent.mkdir()
    record = data.with_name("seen.jsonl")
    data.write_text("".join(json.dumps(row | {"record": str(record)}) + "\n" for row in rows))
    iterations = spec.get("algorithm", {}).get("iterations", 1)
    own = {
        "dataset": {"path": str(data)},
        "rewards": [
            {"name": "custom", "function": "support.own_rewards:recording_letters", "alias": "letters"}
        ],
        "training": {
            "maxSteps": iterations,
            "gradientAccumulationSteps": 2,
            "learningRate": 0.3,
            "maxGradNorm": 0,
        },
        "rollout": {"maxCompletionTokens": 40},
        "update": {"maxTokens": 150},
        "checkpoints": {"every": 100},
        "trainerArgs": {"optim": "sgd"},
    }
    document = tiny_manifest(model_dir, **merged(own, spec))
    train_manifest(folder / "ours", document)
    return document, record


def compare(folder, model_dir, spec, arguments, rows=ROWS, rewards=letters):
    """Returns the difference of the two changes to the weights, relative to stock TRL's, and both logs.

    With plain gradient descent, the change is the gradient.
    """
    document, record = train_recorded(folder, model_dir, spec, rows)
    iterations = spec.get("algorithm", {}).get("iterations", 1)
    parsed, export = parse_run(document, "").spec, max(folder.glob("ours/exports/step-*"))
    settings = {
        "num_generations": 4,
        "learning_rate": 0.3,
        "max_grad_norm": 0,
        "max_steps": iterations,
        "gradient_accumulation_steps": 2,
        "max_completion_length": 40,
        "optim": "sgd",
        "bf16": False,
        "logging_steps": 1,
        "deepspeed": deepspeed_config(parsed),
    }
    config = GRPOConfig(folder, use_cpu=True, save_strategy="no", report_to=[], **settings | arguments)
    chats = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows]
    trainer = Replaying(
        str(model_dir),
        rewards,
        config,
        datasets.Dataset.from_list(chats),
        processing_class=AutoTokenizer.from_pretrained(model_dir, padding_side="left"),
        peft_config=lora_config(parsed.training.lora),
    )
    trainer.seen = [json.loads(line) for line in record.read_text().splitlines()]
    trainer.train()
    model = trainer.model.merge_and_unload() if isinstance(trainer.model, PeftModel) else trainer.model
    stock = {name: _whole(value) for name, value in model.named_parameters()}
    unset_hf_deepspeed_config()  # or these would be loaded in shards
    start, ours = weights_of(model_dir), weights_of(export)
    apart, moved = (
        torch.cat([(stock[name] - other[name]).flatten() for name in stock]).norm() for other in (ours, start)
    )
    return float(apart / moved), metrics_of(folder / "ours"), trainer.state.log_history[:-1]


def _whole(parameter):
    with gathered([parameter]):
        return parameter.detach().clone()


def main(folder, model_dir, cases):
    torch.distributed.destroy_process_group = lambda: None  # the next case needs it
    gc.freeze()  # Accelerate collects garbage for each trainer
    found = []
    for number, (spec, arguments, useful) in enumerate(json.loads(cases)):
        rows = [row | {"useful": n in useful} for n, row in enumerate(ROWS)] if useful else ROWS
        difference, ours, _ = compare(Path(folder, str(number)), Path(model_dir), spec, arguments, rows)
        found.append([difference, [row["update/trained_share"] for row in ours]])
    if os.environ["RANK"] == "0":
        Path(folder, "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
