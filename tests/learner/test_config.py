"""The settings that the learner and DeepSpeed are given."""

import json
from pathlib import Path
from typing import get_args

import pytest
from trl import GRPOConfig

from grpo_api.managed_args import MANAGED_ARGS
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Scheduler
from grpo_trainer.learner.config import deepspeed_config, learner_config
from support.in_process import train_here
from support.local import distance, weights_of
from support.runs import make_spec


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
    arguments = learner_config(make_spec(**spec), Path(), has_flash_attention=True).model_arguments
    assert (arguments["dtype"], arguments["attn_implementation"]) == (dtype, attention)


def test_deepspeed_accepts_the_settings_for_gpus():
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    spec = make_spec(workers={"gpus": 8}, training={"sharding": "ZeRO3", "offload": "OptimizerAndParameters"})
    zero = DeepSpeedZeroConfig(**deepspeed_config(spec)["zero_optimization"])
    assert (zero.stage, zero.offload_param.device, zero.offload_optimizer.device) == (3, "cpu", "cpu")


@pytest.mark.parametrize(("optimiser", "is_replaced"), [(None, True), ("adamw_torch", True), ("sgd", False)])
def test_only_adamw_gives_way_to_deepspeeds_when_offloaded(optimiser, is_replaced):
    training = {"sharding": "ZeRO2", "offload": "Optimizer"}
    spec = make_spec(workers={"gpus": 8}, training=training, trainerArgs={"optim": optimiser})
    assert deepspeed_config(spec)["zero_force_ds_cpu_optimizer"] == is_replaced


@pytest.mark.parametrize(("function", "is_taught"), [("first_has_no_value", True), ("away_for_some", False)])
def test_completion_with_no_value_is_the_worst_of_its_group_unless_an_outage_is_why(
    tmp_path, tiny_model, function, is_taught
):
    rewards = [{"name": "custom", "function": f"support.own_rewards:{function}"}]
    moved = distance(
        train_here(tmp_path, tiny_model, rewards=rewards, training={"maxSteps": 2}), weights_of(tiny_model)
    )
    steps = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert (moved > 0, any(step.get("grading/outages") for step in steps)) == (is_taught, not is_taught)
