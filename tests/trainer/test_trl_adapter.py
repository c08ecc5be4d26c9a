"""Holds the trainer to stock TRL: the same seed and settings must give the same weights."""

import json
import re
from pathlib import Path
from typing import get_args

import datasets
import pytest
from peft import PeftModel
from transformers import AutoTokenizer, set_seed
from trl import GRPOConfig, GRPOTrainer

from grpo_api.managed_args import MANAGED_ARGS
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Loss, Scheduler
from grpo_trainer.trl_adapter.config import deepspeed_config, lora_config, trl_arguments
from support.local import distance, weights_of
from support.runs import SUMS, make_spec
from trainer.in_process import train_here


def starts_with_a_letter(completions, **_):
    return [float(bool(re.match(r"\s*[a-zA-Z]", completion[0]["content"]))) for completion in completions]


def train_stock(folder, model_dir, lora=None, **arguments):
    rows = [{"prompt": [{"role": "user", "content": json.loads(line)["prompt"]}]} for line in SUMS.open()]
    settings = {"num_generations": 4, "learning_rate": 1e-2, "max_steps": 4, "max_completion_length": 8}
    config = GRPOConfig(
        folder, use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings | arguments
    )
    trainer = GRPOTrainer(
        str(model_dir),
        starts_with_a_letter,
        config,
        datasets.Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained(model_dir, padding_side="left"),
        peft_config=lora,
    )
    trainer.train()
    is_adapted = isinstance(trainer.model, PeftModel)
    return (trainer.model.merge_and_unload() if is_adapted else trainer.model).state_dict()


SETTINGS = [
    *(
        ({"algorithm": {"loss": loss, "iterations": 2}}, {"loss_type": loss, "num_iterations": 2})
        for loss in get_args(Loss)
    ),
    ({"algorithm": {"beta": 0.5, "scaleRewards": "batch"}}, {"beta": 0.5, "scale_rewards": "batch"}),
    (
        {
            "algorithm": {"maskTruncated": True, "scaleRewards": "none"},
            "rollout": {"maxCompletionTokens": 40},
        },
        {"mask_truncated_completions": True, "scale_rewards": "none", "max_completion_length": 40},
    ),
    (
        {
            "training": {"scheduler": "cosine", "warmupRatio": 0.25, "gradientAccumulationSteps": 2},
            "rollout": {"temperature": 0.7, "topK": 20},
        },
        {"lr_scheduler_type": "cosine", "warmup_steps": 1, "gradient_accumulation_steps": 2}
        | {"temperature": 0.7, "top_k": 20},
    ),
]


@pytest.mark.parametrize(
    ("spec", "arguments"), SETTINGS, ids=lambda value: "-".join(map(str, value.values()))
)
def test_weights_equal_those_of_stock_trl(tmp_path, tiny_model, spec, arguments):
    ours = train_here(tmp_path, tiny_model, **spec)
    assert distance(ours, weights_of(tiny_model)) > 1e-3
    assert distance(ours, train_stock(tmp_path / "stock", tiny_model, **arguments)) == 0


def test_lora_weights_equal_those_of_stock_trl(tmp_path, tiny_model):
    ours = train_here(tmp_path, tiny_model, training={"lora": {"rank": 4}})
    set_seed(42)
    stock = train_stock(
        tmp_path / "stock", tiny_model, lora_config(make_spec(training={"lora": {"rank": 4}}).training.lora)
    )
    assert distance(ours, weights_of(tiny_model)) > 1e-3
    assert distance(ours, stock) < 1e-6


@pytest.mark.parametrize("scheduler", get_args(Scheduler))
def test_every_scheduler_trains(tmp_path, tiny_model, scheduler):
    arguments = {"min_lr_rate": 0.1} if "min_lr" in scheduler else None
    arguments = {"num_decay_steps": 1} if scheduler == "warmup_stable_decay" else arguments
    training = {"scheduler": scheduler, "schedulerArgs": arguments, "maxSteps": 2}
    assert distance(train_here(tmp_path, tiny_model, training=training), weights_of(tiny_model)) > 1e-3


def test_each_option_of_trl_has_one_home():
    options = {name for name, field in GRPOConfig.__dataclass_fields__.items() if field.init}
    assert set(TrainerArgs.model_fields) | set(MANAGED_ARGS) == options
    assert not set(TrainerArgs.model_fields) & set(MANAGED_ARGS)


@pytest.mark.parametrize(
    ("spec", "dtype", "attention"),
    [
        ({}, "float32", "sdpa"),
        ({"workers": {"gpus": 8}}, "float32", "flash_attention_2"),
        ({"workers": {"gpus": 8}, "training": {"sharding": "ZeRO3"}}, "bfloat16", "flash_attention_2"),
        ({"workers": {"gpus": 8}, "model": {"dtype": "float32"}}, "float32", "sdpa"),
    ],
)
def test_updates_are_never_added_to_16_bit_weights(spec, dtype, attention):
    arguments = trl_arguments(make_spec(**spec), "run", Path(), has_flash_attention=True)["model_init_kwargs"]
    assert (arguments["dtype"], arguments["attn_implementation"]) == (dtype, attention)


def test_deepspeed_accepts_the_settings_for_gpus():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    spec = make_spec(workers={"gpus": 8}, training={"sharding": "ZeRO3", "offload": "OptimizerAndParameters"})
    zero = DeepSpeedZeroConfig(**deepspeed_config(spec)["zero_optimization"])
    assert (zero.stage, zero.offload_param.device, zero.offload_optimizer.device) == (3, "cpu", "cpu")


def first_has_no_value(completions, **_):
    return [None, *[1.0] * (len(completions) - 1)]


def test_completion_with_no_reward_leaves_its_group(tmp_path, tiny_model):
    # Were it counted as 0, the others of its group would have an advantage.
    rewards = [{"name": "custom", "function": "trainer.test_trl_adapter:first_has_no_value"}]
    assert distance(train_here(tmp_path, tiny_model, rewards=rewards), weights_of(tiny_model)) == 0
