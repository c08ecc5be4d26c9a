"""`grpo run` and `grpo eval` in bfloat16. Each trainer uses flash-attn if it is installed."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from episodes.players import LAKE, batches_of, lake_manifest
from gpu.devices import IS_CPU, grpo, need_gpus, on_devices, train
from grpo_trainer.episodes.traces import read_episodes
from retriever.runs import exported
from support.adapters import exact_weights, exported_share
from support.local import distance, metrics_of, status_of, weights_of
from support.runs import EMPLOYERS, SUMS, retriever_manifest, sft_manifest, tiny_manifest
from support.tiny_model import write_tiny_experts
from support.vllm import steps_out_of_sync

pytestmark = pytest.mark.gpu

# Of the mean gap between two log-probabilities of a token, what bfloat16 may account for.
ROUNDING = 0.015
LORA = {"lora": {"rank": 4}}
OFFLOADED = {"sharding": "ZeRO3", "offload": "OptimizerAndParameters"}
SLEEPING = {"vllm_enable_sleep_mode": True}
CRASHING = """
import os, signal

def letter(completions, trainer_state, **_):
    if (trainer_state.global_step, os.environ["GRPO_ATTEMPT"]) == (5, "1"):
        os.kill(os.getppid(), signal.SIGKILL)  # the rank that has called it
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""


def last_export(run_dir):
    return max(run_dir.glob("exports/step-*"))


def movement(run_dir, start):
    """The gap that a vLLM would show if it had kept the starting weights."""
    ids = torch.arange(3, 99).view(6, 16)
    before, after = (
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32")(ids).logits.log_softmax(-1)
        for folder in (start, last_export(run_dir))
    )
    return (before - after).abs().mean().item()


def assert_vllm_kept_up(run_dir, start):
    rows = [row for row in metrics_of(run_dir) if row["update/trained_share"]]
    assert (len(rows) > 1, steps_out_of_sync(rows, ROUNDING)) == (True, [])
    assert movement(run_dir, start) > 3 * ROUNDING


@pytest.mark.parametrize("ranks", [1, 2], ids=["1 rank", "2 ranks"])
@pytest.mark.parametrize(
    "training",
    [
        {"sharding": "DDP"},
        {"sharding": "ZeRO2", "offload": "Optimizer"},
        {"sharding": "ZeRO3"} | LORA,
        OFFLOADED,
        {"sharding": "FSDP2"},
        {"sharding": "FSDP2"} | LORA,
        OFFLOADED | {"sharding": "FSDP2"},
    ],
    ids=["DDP", "ZeRO2 offloaded", "ZeRO3 LoRA", "ZeRO3 offloaded", "FSDP2", "FSDP2 LoRA", "FSDP2 offloaded"],
)
def test_transformers_engine_trains_and_resumes_after_a_crash(tmp_path, model, training, ranks):
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "my"}, "data": {"my.py": CRASHING}}
    document = tiny_manifest(
        model,
        rewards=[{"name": "custom", "function": "my:letter", "configMap": "my"}],
        rollout={"engine": "Transformers"},
        algorithm={"beta": 0.01},
        training=training | {"maxSteps": 6},
        restarts={"limit": 1, "backoffSeconds": 0},
    )
    run_dir = train(tmp_path, code, on_devices(document, ranks))
    rows = metrics_of(run_dir)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6]
    assert (rows[1]["attempt"], rows[-1]["attempt"], rows[0]["kl"] < 1e-3 < rows[-1]["kl"]) == (1, 2, True)
    assert movement(run_dir, model) > 3 * ROUNDING


@pytest.mark.parametrize(
    ("ranks", "gpus", "rollout", "training"),
    [
        pytest.param(1, 1, {}, {"sharding": "DDP"}, id="DDP"),
        pytest.param(1, 1, {}, {"sharding": "ZeRO2"} | LORA, id="ZeRO2 LoRA"),
        pytest.param(2, 1, {}, {"sharding": "ZeRO3"}, id="ZeRO3 2 ranks"),
        pytest.param(1, 2, {}, {}, id="data parallel"),
        pytest.param(1, 2, {"tensorParallel": 2}, LORA, id="tensor parallel LoRA"),
    ],
)
def test_sidecar_gets_each_steps_weights(tmp_path, model, ranks, gpus, rollout, training):
    document = tiny_manifest(model, rollout={"engine": "Sidecar"} | rollout, training=training)
    assert_vllm_kept_up(train(tmp_path, on_devices(document, ranks, gpus)), model)


def test_ranks_of_one_pod_share_a_sidecar_that_overlaps(tmp_path, model):
    document = tiny_manifest(model, rollout={"engine": "Sidecar", "overlap": True})
    rows = metrics_of(train(tmp_path, on_devices(document, 2, 1)))
    assert (rows[0]["sampling/staleness"], max(row["sampling/staleness"] for row in rows)) == (0, 1)
    assert steps_out_of_sync([row for row in rows if not row["sampling/staleness"]], ROUNDING) == []


@pytest.mark.parametrize(
    ("ranks", "gpus", "training"),
    [
        pytest.param(1, 1, {"sharding": "DDP"}, id="DDP"),
        pytest.param(2, 1, {"sharding": "ZeRO3"}, id="ZeRO3 2 ranks"),
        pytest.param(1, 2, LORA, id="tensor parallel LoRA"),
    ],
)
def test_pool_gets_each_steps_weights(tmp_path, model, ranks, gpus, training):
    rollout = {"engine": "Pool", "pool": {"replicas": 1}, "tensorParallel": gpus}
    document = tiny_manifest(model, rollout=rollout, training=training)
    assert_vllm_kept_up(train(tmp_path, on_devices(document, ranks, gpus)), model)


@pytest.mark.parametrize(
    ("ranks", "rollout", "training", "arguments"),
    [
        pytest.param(1, {}, {"sharding": "DDP"}, {}, id="DDP"),
        pytest.param(1, {}, OFFLOADED, SLEEPING, id="ZeRO3 offloaded asleep"),
        pytest.param(2, {"tensorParallel": 2}, {"sharding": "ZeRO3"}, {}, id="ZeRO3 tensor parallel"),
    ],
)
def test_colocated_vllm_gets_each_steps_weights(tmp_path, model, ranks, rollout, training, arguments):
    need_gpus(ranks, or_cpu=not (rollout or arguments))
    spec = {"rollout": {"engine": "Colocated"} | rollout, "training": training, "trainerArgs": arguments}
    assert_vllm_kept_up(train(tmp_path, on_devices(tiny_manifest(model, **spec), ranks)), model)


def test_colocated_vllm_gets_the_weights_of_experts(tmp_path):
    """The GPU's kernels for experts rearrange their weights, so a sync must do that again."""
    experts = write_tiny_experts(tmp_path / "model")
    document = tiny_manifest(experts, rollout={"engine": "Colocated"})
    assert_vllm_kept_up(train(tmp_path, on_devices(document)), experts)


def test_colocated_lora_leaves_the_frozen_weights_as_they_were(tmp_path, model):
    document = tiny_manifest(model, rollout={"engine": "Colocated"}, training=LORA)
    run_dir = train(tmp_path, on_devices(document))
    assert_vllm_kept_up(run_dir, model)
    exact, found = exact_weights(last_export(run_dir), model)[0], weights_of(last_export(run_dir))
    # Each is one of the two numbers of bfloat16 around the exact one.
    for name, value in exact.items():
        torch.testing.assert_close(found[name].float(), value, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("sharding", ["DDP", "ZeRO2", "ZeRO3"])
def test_small_update_of_adapters_is_in_the_export(tmp_path, model, sharding):
    training = {"sharding": sharding, "learningRate": 1e-6, "lora": {"rank": 16}, "maxSteps": 6}
    document = tiny_manifest(model, rollout={"engine": "Transformers"}, training=training)
    export = last_export(train(tmp_path, on_devices(document, 1 + (sharding == "ZeRO3"))))
    assert exported_share(export, model) == pytest.approx(1, abs=0.2)


def test_episodes_are_played_by_the_trainers_model(tmp_path, player):
    spec = {"rollout": {"engine": "Transformers"}, "episodes": {"groups": 4}, "training": OFFLOADED}
    run_dir = train(tmp_path, on_devices(lake_manifest(player, **spec)))
    assert any(step.continues for episode in batches_of(run_dir)[1] for step in episode.steps)
    assert movement(run_dir, player) > 3 * ROUNDING


@pytest.mark.parametrize("engine", ["Colocated", "Sidecar"])
def test_episodes_are_played_by_vllm(tmp_path, player, engine):
    arguments = SLEEPING if engine == "Colocated" and not IS_CPU else {}
    document = lake_manifest(
        player, rollout={"engine": engine}, episodes={"groups": 4}, trainerArgs=arguments
    )
    assert_vllm_kept_up(train(tmp_path, on_devices(document, 1, int(engine == "Sidecar"))), player)


@pytest.mark.parametrize("with_liger", [False, True], ids=["plain", "Liger"])
def test_sft_lowers_its_loss_and_is_benchmarked(tmp_path, model, with_liger):
    need_gpus(1, or_cpu=not with_liger)
    benchmark = {"name": "custom", "path": str(SUMS), "limit": 4, "maxCompletionTokens": 4}
    document = sft_manifest(
        model,
        training={"sharding": "ZeRO2", "maxSteps": 8},
        trainerArgs={"use_liger_kernel": with_liger},
        checkpoints={"every": 8},
        benchmarks=[benchmark | {"reward": {"name": "accuracy"}}],
    )
    run_dir = train(tmp_path, on_devices(document))
    first, *_, last = metrics_of(run_dir)
    assert last["loss"] < first["loss"] - 0.5
    assert [each["step"] for each in status_of(run_dir)["checkpoints"] if each["benchmarks"]] == [0, 8]


@pytest.mark.parametrize("gpus", [1, 2], ids=["1 GPU", "2 GPUs"])
def test_benchmark_on_vllm_plays_as_transformers_does(tmp_path, player, gpus):
    need_gpus(gpus, or_cpu=gpus == 1)
    options = ["-b", "environment", "--limit", 4, "--temperature", 0, "--max-completion-tokens", 1]
    options += ["--environment", json.dumps(LAKE | {"maxPromptTokens": 1024})]
    logprobs = []
    for engine, count in (("vllm", 0 if IS_CPU else gpus), ("transformers", 0)):
        done = grpo(
            "eval", player, *options, "--engine", engine, "--gpus", count, "--output", tmp_path / engine
        )
        assert done.returncode == 0, done.stdout + done.stderr
        episodes = read_episodes(tmp_path / engine / "environment/episodes.jsonl")
        logprobs.append([episode.steps[0].logprobs[0] for episode in episodes])
    # Not the tokens: a random model's two likeliest can be closer than bfloat16 tells apart.
    assert (len(logprobs[0]), logprobs[0]) == (4, pytest.approx(logprobs[1], abs=ROUNDING))


@pytest.mark.parametrize("ranks", [1, 2], ids=["1 rank", "2 ranks"])
def test_retriever_trains_and_is_benchmarked(tmp_path, tiny_encoder, ranks):
    benchmark = {"name": "fact_f1", "path": str(EMPLOYERS), "limit": 16}
    document = retriever_manifest(tiny_encoder, benchmarks=[benchmark], checkpoints={"every": 4})
    run_dir = train(tmp_path, on_devices(document, ranks))
    weights = exported(run_dir)
    state, action = (
        {k.split(".", 1)[1]: v for k, v in weights.items() if k.startswith(role)} for role in "sa"
    )
    assert 1e-3 < distance(state, action) < 1  # they start as one encoder
    assert status_of(run_dir)["best"]["score"] > 0


def test_retriever_asks_a_reader_on_a_gpu_of_its_own(tmp_path, tiny_encoder, model):
    need_gpus(2)
    sidecar = {"maxModelTokens": 1024, "args": [] if IS_CPU else ["--gpu-memory-utilization=0.5"]}
    document = retriever_manifest(
        tiny_encoder,
        feedback={"source": "Reader"},
        reader={"model": str(model), "maxCompletionTokens": 4, "sidecar": sidecar},
        training={"maxSteps": 1},
    )
    (row,) = metrics_of(train(tmp_path, on_devices(document)))
    assert (row["grading/truncated"] > 0, row["grading/prompts_too_long"]) == (True, 0)
