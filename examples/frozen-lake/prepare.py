"""Writes what run.yaml starts from: a tiny model with random weights, and random moves for it to imitate.

The moves teach it the form of a reply and nothing of the game, so all that it then gains is GRPO's.
"""

import json
import random
import re
import string
from pathlib import Path

import torch
import yaml
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from grpo_api.environments import Environment
from grpo_trainer.environments import turns
from grpo_trainer.environments.catalogue import opened

HERE = Path(__file__).parent
OUT = HERE / "start"
EXAMPLES, FIRST_SEED = 2048, 2_000_000
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def example(rules: Environment, seed: int) -> dict[str, str]:
    game, chance = rules.mix[0], random.Random(seed)
    with opened(game) as lake:
        start = turns.introduction(rules, game, lake.instruction, lake.actions)
        asked = turns.question(rules, game, 1, lake.reset(seed), chance.randint(1, game.action_budget))
        return {
            "prompt": f"{start}\n\n{asked}",
            "completion": f"<answer>{chance.choice(lake.actions)}</answer>",
        }


def tokenizer_for(prompt: str) -> PreTrainedTokenizerFast:
    """A character is a token, and so is each text that never changes."""
    start, _, left, end = re.fullmatch(
        r"(.*State:\n)(.*)(\nActions left: )\d+(.*)", prompt, re.DOTALL
    ).groups()
    words = [
        start,
        left,
        end,
        "<user>",
        "<assistant>",
        "<answer>",
        "</answer>",
        "Up",
        "Down",
        "Left",
        "Right",
    ]
    tokens = ["<pad>", "<end>", "<unk>", *words, *string.digits, *"\n_OGP"]
    backend = Tokenizer(models.WordLevel({token: at for at, token in enumerate(tokens)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("[\\s\\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    backend.add_tokens(words)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<end>",
        unk_token="<unk>",
        chat_template=TEMPLATE,
    )


def main() -> None:
    *_, sweep = yaml.safe_load_all((HERE / "run.yaml").read_text())
    rules = Environment.model_validate(sweep["spec"]["template"]["spec"]["environment"])
    rows = [example(rules, FIRST_SEED + number) for number in range(EXAMPLES)]
    tokenizer = tokenizer_for(rows[0]["prompt"])
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=128,
        initializer_range=0.1,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    LlamaForCausalLM(config).save_pretrained(OUT / "model")
    tokenizer.save_pretrained(OUT / "model")
    (OUT / "moves.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
