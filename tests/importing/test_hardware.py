"""The GPU count, and the sharding."""

import json
from pathlib import Path

import pytest

from grpo_api.errors import InputError
from grpo_cli.importing.source import Source
from importing.recipes import GRPO, SFT, notes_on, refusal, run_of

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
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}", "FSDP2", "None"),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_offload_params: true}",
            "FSDP2",
            "OptimizerAndParameters",
        ),
        ("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: NO_SHARD}", "DDP", "None"),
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


def test_hybrid_sharding_becomes_a_replica_on_each_node():
    run = with_launcher("distributed_type: FSDP\nfsdp_config: {fsdp_sharding_strategy: HYBRID_SHARD}")
    assert (run.spec.training.sharding, run.spec.training.nodes_per_replica) == ("FSDP2", 1)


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


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_processes": 3}, (1, 3, "ZeRO3")),
        ({"num_processes": "2", "multi_gpu": True}, (1, 2, "DDP")),
        ({"num_processes": 16, "num_machines": 2}, (2, 8, "ZeRO3")),
        ({"num_processes": 16, "num_machines": 2, "options": {"nodes": 4}}, (4, 4, "ZeRO3")),
        ({"num_processes": 16, "num_machines": 2, "options": {"gpus": 1}}, (2, 1, "ZeRO3")),
        ({"accelerate_config": "zero2"}, (1, 8, "ZeRO2")),
        ({"accelerate_config": "single_gpu"}, (1, 1, "DDP")),
        ({"accelerate_config": "fsdp2", "num_processes": 4}, (1, 4, "FSDP2")),
        ({"accelerate_config": "fsdp2", "num_processes": 4, "optim": "adafactor"}, (1, 4, "ZeRO3")),
        ({"use_deepspeed": True, "zero_stage": 2, "num_processes": 4}, (1, 4, "ZeRO2")),
    ],
)
@pytest.mark.parametrize("base", [GRPO, SFT])
def test_a_recipes_own_launch_is_kept_unless_a_flag_says_otherwise(base, changes, expected):
    spec = run_of(base, **changes).spec
    assert (spec.workers.nodes, spec.workers.gpus, spec.training.sharding) == expected


def test_a_recipes_processes_hold_over_any_config(tmp_path):
    (tmp_path / "own.yaml").write_text(accelerate(zero_stage=2))
    own = {"accelerate_config": "own.yaml", "file": tmp_path / "recipe.yaml"}
    assert [run_of(**own, num_processes=count).spec.workers.gpus for count in (None, 3)] == [2, 3]
    given = Source.parse(accelerate(zero_stage=3), Path("given.yaml"))
    spec = run_of(**own, num_processes=3, options={"launcher": given}).spec
    assert (spec.workers.gpus, spec.training.sharding) == (3, "ZeRO3")


def test_a_recipe_that_splits_a_group_keeps_its_processes_and_gets_the_nearest_batch():
    run = run_of(**FOUR, num_processes=1, num_generations=6, gradient_accumulation_steps=8)
    assert (run.spec.workers.gpus, run.spec.batch_size) == (1, 36)
    assert "9 and not 8, as a batch of 32" in notes_on(run, "gradient_accumulation_steps")


def test_processes_that_leave_vllm_no_gpu_are_noted():
    assert "a node needs 9 GPUs" in notes_on(run_of(num_processes=8, use_vllm=True), "num_processes")
    assert not notes_on(run_of(num_processes=7, use_vllm=True), "num_processes")


def test_the_launchers_precision_holds_where_the_recipe_has_no_other():
    assert run_of(bf16=None, mixed_precision="fp16").spec.dtype == "float16"
    assert run_of(bf16=None, mixed_precision="bf16").spec.dtype == "bfloat16"
    assert run_of(bf16=True, mixed_precision="fp16").spec.dtype == "bfloat16"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_processes": 0}, "num_processes: must be a whole number"),
        ({"num_processes": "auto"}, "num_processes: must be a whole number"),
        ({"num_processes": 7, "num_machines": 2}, "do not go evenly"),
        (FOUR | {"num_processes": 3}, "num_processes 3 does not fit"),
        ({"accelerate_config": "absent.yaml"}, "Give that file with --accelerate"),
    ],
)
def test_a_launch_that_cannot_be_kept(changes, words):
    assert words in refusal(**changes)
