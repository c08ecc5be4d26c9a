"""Holds the packed update to stock TRL's gradient, on the same completions."""

import itertools
import json
import os
import re
import subprocess
import sys
from typing import get_args

import pytest
import transformers

from grpo_api.training import Loss
from learner.parity import compare
from support.runs import ROOT, merged

LIMIT = 1e-4


def case(loss, beta, iterations):
    spec = {"algorithm": {"loss": loss, "beta": beta, "iterations": iterations}}
    return spec, {"loss_type": loss, "beta": beta, "num_iterations": iterations}


EVERY = list(itertools.product(get_args(Loss), (0, 0.1), (1, 4)))


@pytest.mark.parametrize(
    ("loss", "beta", "iterations"),
    [
        pytest.param(*each, marks=[] if each[1:] in ((0, 4), (0.1, 1)) else pytest.mark.acceptance)
        for each in EVERY
    ],
)
def test_every_loss(tmp_path, tiny_model, loss, beta, iterations):
    difference, ours, stock = compare(tmp_path, tiny_model, *case(loss, beta, iterations))
    assert difference < LIMIT
    assert [row["loss"] for row in ours] == pytest.approx([row["loss"] for row in stock], rel=1e-3, abs=1e-5)
    assert (ours[0]["update/trained_share"] == 1, ours[0]["update/passes"] > 1) == (beta > 0, True)


def passed_on(**arguments):
    return {"trainerArgs": arguments}, arguments


OPTIONS = {
    "masked and scaled by batch": (
        {"algorithm": {"maskTruncated": True, "scaleRewards": "batch", "loss": "grpo"}},
        {"mask_truncated_completions": True, "scale_rewards": "batch", "loss_type": "grpo"},
    ),
    "temperature and schedule": (
        {
            "training": {"scheduler": "cosine", "warmupRatio": 0.25, "maxSteps": 4},
            "rollout": {"temperature": 0.7},
        },
        {"lr_scheduler_type": "cosine", "warmup_steps": 1, "max_steps": 4, "temperature": 0.7},
    ),
    "lora": (
        {"training": {"lora": {"rank": 4}, "maxSteps": 2}, "algorithm": {"beta": 0.1}},
        {"beta": 0.1, "max_steps": 2},
    ),
    "no checkpointing": ({"training": {"gradientCheckpointing": False}}, {"gradient_checkpointing": False}),
    "two generations in a step": passed_on(steps_per_generation=1),
    "two steps from a generation": (
        {"trainerArgs": {"steps_per_generation": 4}, "training": {"maxSteps": 2}},
        {"steps_per_generation": 4, "max_steps": 2},
    ),
    "sequence ratios": tuple(
        map(merged, case("bnpo", 0.1, 4), passed_on(importance_sampling_level="sequence"))
    ),
    "off-policy mask": tuple(map(merged, case("bnpo", 0, 4), passed_on(off_policy_mask_threshold=0.01))),
    "entropy quantile": passed_on(top_entropy_quantile=0.5),
    "entropy bonus": passed_on(entropy_coef=0.1),
    "eager attention": ({"model": {"attention": "eager"}}, {}),
    "not packed": ({"update": {"packed": False, "maxTokens": None}}, {}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_option(tmp_path, tiny_model, name):
    assert compare(tmp_path, tiny_model, *OPTIONS[name])[0] < LIMIT


@pytest.mark.parametrize(
    ("architecture", "settings", "is_padded"),
    [
        ("qwen2", {}, False),
        (
            "qwen3_moe",
            {
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "moe_intermediate_size": 32,
                "router_aux_loss_coef": 0.0,
            },
            False,
        ),
        ("mistral", {"sliding_window": 16}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
    ],
)
def test_architecture(tmp_path, tiny_model, caplog, architecture, settings, is_padded):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": 104, "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        architecture, num_key_value_heads=2, **sizes, **tokens, **settings
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model_dir := tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(model_dir)
    with caplog.at_level("INFO", "grpo_trainer"):
        assert compare(tmp_path, model_dir, {}, {})[0] < LIMIT
    assert ("Micro-batches are padded" in caplog.text) == is_padded


def on_two_ranks(folder, model_dir, training, cases):
    """Each case has a spec, TRL's arguments, and the rows whose rewards differ if not the usual ones."""
    shared = {"workers": {"nodes": 2}, "training": training}
    given = json.dumps([(merged(shared, spec), arguments, useful) for spec, arguments, useful in cases])
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "learner.parity", folder, model_dir, given]
    # The debug mode checks that all ranks make the same collective calls, with the same shapes. torch's DDP
    # crashes under it on a CPU.
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL" if training else "OFF",
    }
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, "".join(re.findall(r"\[rank0\].*\n", done.stderr)) or done.stderr
    found = json.loads((folder / "found.json").read_text())
    print(f"Largest relative difference: {max(difference for difference, _ in found):.1e}")
    assert [difference < LIMIT for difference, _ in found] == [True] * len(cases), found
    return [shares for _, shares in found]


# The first step has one useful group, whose completions are too short to be worth a second copy of their
# prompt. So one rank has nothing to train on, and in the second step neither has.
SPARSE = (
    {
        "trainerArgs": {"shuffle_dataset": False},
        "training": {"maxSteps": 2},
        "rollout": {"maxCompletionTokens": 2},
    },
    {"shuffle_dataset": False, "max_steps": 2, "max_completion_length": 2},
    [0],
)


@pytest.mark.slow
def test_two_sharded_ranks_and_a_rank_with_nothing_to_train_on(tmp_path, tiny_model):
    cases = [SPARSE, (*case("bnpo", 0.1, 1), None)]
    assert on_two_ranks(tmp_path, tiny_model, {"sharding": "ZeRO3"}, cases)[0] == [1 / 8, 0]


@pytest.mark.acceptance
@pytest.mark.parametrize("loss", get_args(Loss))
def test_every_loss_on_two_sharded_ranks(tmp_path, tiny_model, loss):
    cases = [(*case(*each), None) for each in EVERY if each[0] == loss]
    on_two_ranks(tmp_path, tiny_model, {"sharding": "ZeRO3"}, cases)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "training", [{}, {"sharding": "ZeRO2"}, {"sharding": "ZeRO2", "offload": "Optimizer"}], ids=str
)
def test_other_shardings(tmp_path, tiny_model, training):
    one_micro_batch = (
        {"training": {"gradientAccumulationSteps": 1}},
        {"gradient_accumulation_steps": 1},
        None,
    )
    on_two_ranks(tmp_path, tiny_model, training, [SPARSE, (*case("grpo", 0.1, 4), None), one_micro_batch])


def test_16_bits_under_autocast(tmp_path, tiny_model):
    spec = {"model": {"dtype": "bfloat16"}, "rollout": {"maxCompletionTokens": 4}}
    assert compare(tmp_path, tiny_model, spec, {"bf16": True, "max_completion_length": 4})[0] < 0.05
