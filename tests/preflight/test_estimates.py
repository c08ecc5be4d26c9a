"""Steps, parallelism, memory and disk."""

import re
from dataclasses import replace

import pytest
from trl.kernels.chunked_logprob import TOKEN_CHUNK_SIZE
from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE

from grpo_api.yaml_files import parse_documents
from grpo_trainer.preflight import disk, footprint, memory, steps
from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.parallelism import check_parallelism
from grpo_trainer.preflight.shape import Shape, quantity_bytes
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.verdicts import GIB
from preflight.checking import SUMS, said, spec_of, troubles
from support.in_process import train_manifest
from support.local import metrics_of
from support.runs import make_spec, merged, rows_file, sft_manifest, tiny_manifest

# Qwen2.5-7B
N = 7_615_616_512
SEVEN_B = Shape(N, 28, 3584, 18944, 28, 4, 128, 152064, {"layers.q_proj": 2_523_136})
BY_EPOCHS = {"maxSteps": None, "perDeviceBatchSize": 4}


@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (
            tiny_manifest,
            {
                "training": BY_EPOCHS | {"epochs": 0.3, "gradientAccumulationSteps": 2},
                "trainerArgs": {"steps_per_generation": 3},
                "algorithm": {"iterations": 2},
                "rollout": {"maxCompletionTokens": 2},
            },
        ),
        (
            sft_manifest,
            {
                "training": BY_EPOCHS | {"epochs": 1.5, "gradientAccumulationSteps": 2},
                "sequences": {"maxTokens": 20},
            },
        ),
        (
            sft_manifest,
            {
                "training": BY_EPOCHS | {"perDeviceBatchSize": 1, "lora": {"rank": 32}},
                "sequences": {"maxTokens": 73, "packing": True},
            },
        ),
    ],
    ids=["grpo", "sft", "packed"],
)
def test_steps_saves_and_disk_are_the_real_trainers(tmp_path, tiny_model, make, spec):
    dataset, checkpoints = {"path": rows_file(tmp_path, SUMS[:19])}, {"every": "30%", "keep": 50}
    document = make(tiny_model, dataset=dataset, checkpoints=checkpoints, **spec)
    checks = inspect(spec_of(document), Surroundings())
    train_manifest(tmp_path / "run", document)
    total, saved = metrics_of(tmp_path / "run")[-1]["step"], sorted(tmp_path.glob("run/checkpoints/step-*"))
    assert re.search(rf"Steps: {total} .* Saves: {len(saved)},", said(checks, "steps"))
    planned = [step for step in range(99) if steps.is_saved(spec_of(document), step, total)]
    assert planned == [int(path.name[5:]) for path in saved]
    used = sum(path.stat().st_size for path in tmp_path.glob("run/*/step-*/**/*") if path.is_file())
    estimated = float(re.search(r"about ([\d.]+) MiB", said(checks, "disk"))[1]) * 2**20
    assert estimated == pytest.approx(used, rel=0.25)


def test_checkpoint_to_resume_from_is_held_against_the_spec(check, tmp_path, tiny_model):
    train_manifest(tmp_path / "old", tiny_manifest(tiny_model, training={"maxSteps": 1}))

    def resuming(**training):
        here = Surroundings(resume_dir=tmp_path / "old")
        return troubles(check(here=here, resumeFrom={"folder": "old"}, training=training))

    assert resuming() == []
    assert resuming(maxSteps=1) == [("resume", "Warning", "NothingLeft")]
    assert resuming(lora={"rank": 2}) == [("resume", "Error", "InvalidSpec")]


@pytest.mark.parametrize(
    ("spec", "prompts", "reason"),
    [
        ({}, 500, "Passed"),
        ({}, 3, "FewSteps"),
        ({"checkpoints": {"every": 1000}}, 500, "NoCheckpoints"),
        ({"checkpoints": {"every": 1}, "hub": {"repo": "a/b"}}, 500, "ManySaves"),
        ({"training": {"learningRate": 0}}, 500, "NoLearning"),
    ],
)
def test_odd_schedules_warn(spec, prompts, reason):
    assert [check.reason for check in steps.check_steps(make_spec(**spec), prompts)] == [reason]


POOL_OF_EIGHTS = {"engine": "Pool", "pool": {"replicas": 2, "gpus": 8}}


@pytest.mark.parametrize(
    ("shape", "rollout", "words"),
    [
        (SEVEN_B, {"gpus": 4, "tensorParallel": 4}, None),
        (replace(SEVEN_B, kv_heads=2), {"gpus": 4, "tensorParallel": 4}, None),
        (SEVEN_B, {"gpus": 8, "tensorParallel": 8}, "Set it to 1 or 2 or 4."),
        (SEVEN_B, {"gpus": 7, "tensorParallel": 7}, "Set it to 1."),
        (SEVEN_B, {"sidecar": {"weightsSize": "14Gi"}}, "weightsSize to 15Gi"),
        (replace(SEVEN_B, parameters=70 * 10**9), {}, None),
        (SEVEN_B, POOL_OF_EIGHTS | {"tensorParallel": 4}, None),
        (SEVEN_B, POOL_OF_EIGHTS | {"tensorParallel": 8}, "Set it to 1 or 2 or 4."),
    ],
)
def test_vllm_must_be_able_to_split_and_receive_the_model(shape, rollout, words):
    (check,) = check_parallelism(make_spec(workers={"gpus": 1}, rollout=rollout), shape)
    assert check.level == ("Error" if words else "Passed")
    assert (words or "") in check.message


@pytest.mark.parametrize(
    ("trainer_gpus", "of_trainer", "of_pool", "level"),
    [
        (8, "80Gi", "12Gi", "Error"),
        (0, None, "12Gi", "Error"),
        (8, "12Gi", None, "Warning"),
        (8, "12Gi", "48Gi", "Passed"),
    ],
)
def test_pool_is_held_against_its_own_gpus(trainer_gpus, of_trainer, of_pool, level):
    rollout = {"engine": "Pool", "pool": {"replicas": 2, "gpus": 1, "gpuMemory": of_pool}}
    spec = make_spec(workers={"gpus": trainer_gpus}, preflight={"gpuMemory": of_trainer}, rollout=rollout)
    _, of_vllm = memory.check_memory(spec, SEVEN_B, 2048)
    assert (of_vllm.level, "rollout.pool.gpuMemory" in of_vllm.message) == (level, of_pool is None)


def test_logits_are_tiled_as_in_the_installed_trl():
    assert (TOKEN_CHUNK_SIZE, _CHUNKED_LOGPROB_CHUNK_SIZE) == (footprint.TILE_TOKENS, footprint.TILE_WORDS)


@pytest.mark.parametrize(
    ("training", "beta", "bytes_per_parameter"),
    [
        ({}, 0, 16),
        ({}, 0.1, 20),
        ({"sharding": "ZeRO2"}, 0, 2 + 14 / 8),
        ({"sharding": "ZeRO3"}, 0.1, 18 / 8),
        ({"sharding": "ZeRO3", "offload": "Optimizer"}, 0, 2 / 8),
        ({"sharding": "ZeRO3", "offload": "OptimizerAndParameters"}, 0, 0),
        ({"sharding": "FSDP2"}, 0.1, 18 / 8),
        ({"sharding": "FSDP2", "lora": {"rank": 1}}, 0.1, 2 / 8),
        ({"sharding": "FSDP2", "offload": "OptimizerAndParameters"}, 0.1, 0),
        ({"lora": {"rank": 1}}, 0.1, 2),
    ],
)
def test_state_follows_sharding_offload_and_adapters(training, beta, bytes_per_parameter):
    spec = make_spec(workers={"gpus": 8}, training=training, algorithm={"beta": beta})
    assert footprint.estimate(spec, SEVEN_B, 2048, 80 * GIB).least / N == pytest.approx(
        bytes_per_parameter, abs=0.01
    )


@pytest.mark.parametrize(
    ("gpus", "given", "level"), [(8, None, "Warning"), (8, "80Gi", "Error"), (1, "40Gi", "Error")]
)
def test_too_little_memory_names_a_change_that_fits(gpus, given, level):
    spec = {"workers": {"gpus": gpus}, "preflight": {"gpuMemory": given}}
    first = memory.check_memory(make_spec(**spec), SEVEN_B, 8192)[0]
    assert (first.level, first.reason) == (level, "OutOfMemory")
    (changes,) = parse_documents(re.search(r"With (\{.*\}) in", first.message)[1], "advice")
    assert troubles(memory.check_memory(make_spec(**merged(spec, changes)), SEVEN_B, 8192)) == []


def test_activations_alone_never_make_an_error():
    spec = {"workers": {"gpus": 8}, "training": {"sharding": "ZeRO3"}, "preflight": {"gpuMemory": "80Gi"}}
    assert troubles(memory.check_memory(make_spec(**spec), SEVEN_B, 32768)) == []
    found = memory.check_memory(make_spec(**spec, update={"packed": False}), SEVEN_B, 32768)
    assert troubles(found) == [("memory", "Warning", "OutOfMemory")]


def test_colocated_vllm_needs_room_for_the_weights():
    spec = {"workers": {"gpus": 1}, "training": {"lora": {}}, "preflight": {"gpuMemory": "40Gi"}}
    trainer, vllm = memory.check_memory(make_spec(**spec, rollout={"engine": "Colocated"}), SEVEN_B, 512)
    assert (trainer.level, vllm.level) == ("Passed", "Error")
    assert "vLLM 12.0" in trainer.message


def test_cpu_run_is_held_against_its_memory_limit():
    spec = make_spec(workers={"resources": {"limits": {"memory": "64e9"}}})
    assert troubles(memory.check_memory(spec, SEVEN_B, 64)) == [("memory", "Warning", "OutOfMemory")]
    assert [quantity_bytes(each) for each in ("1.5Gi", "2G", "1k", 7)] == [1.5 * GIB, 2e9, 1000, 7]


@pytest.mark.parametrize(
    ("storage", "volume", "level"),
    [
        ({}, None, "Warning"),
        ({"size": "500Gi"}, None, "Passed"),
        ({"existingClaim": "shared"}, None, "Passed"),
        ({}, disk.Volume(free=99 * GIB, capacity=100 * GIB), "Error"),
        ({}, disk.Volume(free=99 * GIB, capacity=1000 * GIB), "Warning"),
    ],
)
def test_small_volume_is_an_error_only_once_it_is_measured(storage, volume, level):
    spec = make_spec(workers={"gpus": 8}, training={"sharding": "ZeRO3"}, storage=storage)
    assert disk.check_disk(spec, disk.estimate(spec, SEVEN_B, 10, 2 * N, 0), volume).level == level
