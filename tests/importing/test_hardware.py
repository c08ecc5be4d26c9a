"""The GPU count, and the sharding."""

import json
from pathlib import Path

import pytest

from grpo_api.errors import InputError
from grpo_cli.importing.source import Source
from importing.recipes import notes_on, refusal, run_of

FOUR = {"per_device_train_batch_size": 4}


@pytest.mark.parametrize(
    ("changes", "gpus", "batch"),
    [
        ({}, 7, 56),
        (FOUR, 6, 24),
        (FOUR | {"options": {"nodes": 2}}, 7, 56),
        (FOUR | {"num_generations": 16}, 4, 16),
        (FOUR | {"num_generations": 64}, 16, 64),
        (FOUR | {"options": {"gpus": 2}}, 2, 8),
        (FOUR | {"generation_batch_size": 64}, 4, 64),
        ({"vllm_mode": "colocate", "vllm_tensor_parallel_size": 3}, 6, 48),
    ],
)
def test_gpus_are_the_nearest_to_a_node_that_fit(changes, gpus, batch):
    spec = run_of(**changes).spec
    assert (spec.workers.gpus, spec.batch_size) == (gpus, batch)


def test_gpus_that_do_not_fit_are_told_those_that_do():
    message = refusal(**FOUR, options={"gpus": 3})
    assert "--gpus 3 does not fit" in message
    assert message.endswith("use --gpus 2 or 4 or 6 or 8")


def with_launcher(text):
    return run_of(options={"launcher": Source.parse(text, Path("launch.yaml"))})


def accelerate(**settings):
    return json.dumps({"distributed_type": "DEEPSPEED", "num_processes": 2, "deepspeed_config": settings})


@pytest.mark.parametrize(
    ("text", "sharding", "offload"),
    [
        (accelerate(zero_stage=3, offload_optimizer_device="none"), "ZeRO3", "None"),
        (accelerate(zero_stage="2", offload_optimizer_device="cpu"), "ZeRO2", "Optimizer"),
        (accelerate(zero_stage=3, offload_param_device="nvme"), "ZeRO3", "OptimizerAndParameters"),
        (accelerate(zero_stage=1, offload_param_device="cpu"), "ZeRO2", "None"),
        ("distributed_type: NO", "DDP", "None"),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}", "ZeRO2", "None"),
        (
            '{\n\t"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}',
            "ZeRO2",
            "Optimizer",
        ),
    ],
)
def test_sharding_comes_from_the_launchers_config(text, sharding, offload):
    spec = with_launcher(text).spec
    assert (spec.training.sharding, spec.training.offload, spec.workers.gpus) == (sharding, offload, 7)


def test_the_launchers_other_keys_are_in_notes():
    run = with_launcher(accelerate(zero_stage=3, zero3_init_flag=True))
    assert "--gpus" in notes_on(run, "num_processes")
    assert notes_on(run, "zero3_init_flag")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (accelerate(zero_stage=4), "launch.yaml: zero_stage"),
        (accelerate(deepspeed_config_file="absent.json"), "absent.json is not there"),
        ("distributed_type: MEGATRON_LM", "launch.yaml: distributed_type"),
        ("learning_rate: 1", "no accelerate or DeepSpeed config"),
    ],
)
def test_bad_launcher_config(text, words):
    with pytest.raises(InputError, match=words):
        with_launcher(text)


def test_a_recipes_deepspeed_file_is_found_from_a_folder_above(tmp_path):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    assert run_of(deepspeed="ds.json", file=tmp_path / "recipes/a.yaml").spec.training.sharding == "ZeRO2"
