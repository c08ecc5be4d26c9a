"""Each FSDP2 layout moves the weights as one plain process does. With plain descent that is the gradient."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers

from learner.fsdp_ranks import take_steps
from support.local import weights_of
from support.runs import ROOT, merged

LIMIT = 1e-4
FSDP = {"training": {"sharding": "FSDP2"}}
LORA = {"training": {"lora": {"rank": 3}}}
KL = {"algorithm": {"beta": 0.5}}
OFFLOAD = {"training": {"offload": "OptimizerAndParameters"}}
CLIPPED = {"training": {"maxGradNorm": 0.05, "gradientCheckpointing": False, "weightDecay": 0.1}}
FOLLOWING = KL | {"trainerArgs": {"sync_ref_model": True, "ref_model_sync_steps": 1}}

# No number of ranks divides the vocabulary or the experts, and one of four ranks gets no expert.
_SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 46, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
_SIZES |= {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
_LINEAR = {
    f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")
}
ARCHITECTURES = {
    "dense": ("llama", {"tie_word_embeddings": True}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "hybrid": ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], **_LINEAR}),
    "experts": (
        "qwen3_moe",
        {
            "num_experts": 3,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "router_aux_loss_coef": 0.0,
        },
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("architectures")
    for name, (kind, settings) in ARCHITECTURES.items():
        transformers.set_seed(0)
        config = transformers.AutoConfig.for_model(kind, **_SIZES, **settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(tiny_model).save_pretrained(folder / name)
    return folder


def launch(folder, ranks, cases):
    (file := folder / "cases.json").write_text(json.dumps(cases))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "learner.fsdp_ranks", folder, file]
    # The debug mode checks that all ranks make the same collective calls, with the same shapes.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, "".join(re.findall(r"(?:\[rank0\]|Case).*\n", done.stderr)) or done.stderr


def relative_difference(start, expected, found):
    start, expected, found = map(weights_of, (start, expected, found))
    apart, moved = (
        torch.cat([(expected[name] - other[name]).flatten() for name in expected]).norm()
        for other in (found, start)
    )
    return float(apart / moved)


def check(folder, models, ranks, cases):
    """Each case is an architecture, what is trained, and a layout, which the single process does without."""
    launch(
        folder,
        ranks,
        [(str(models / name), merged(merged(FSDP, spec), layout)) for name, spec, layout in cases],
    )
    differences = []
    for number, (name, spec, layout) in enumerate(cases):
        sharded, alone = folder / str(number), folder / f"alone-{number}"
        take_steps(alone, models / name, spec)
        differences.append(relative_difference(models / name, alone / "export", sharded / "export"))
        found, expected = (json.loads((each / "found.json").read_text()) for each in (sharded, alone))
        for key in ("loss", "grad_norm"):
            assert [step[key] for step in found["steps"]] == pytest.approx(
                [step[key] for step in expected["steps"]], rel=LIMIT
            ), (key, cases[number])
        shards = layout.get("training", {}).get("nodesPerReplica", ranks)
        assert found["held"] == pytest.approx(1 / shards, abs=0.1)
    print(f"Largest relative difference of {len(cases)} cases: {max(differences):.1e}")
    assert [case for case, each in zip(cases, differences, strict=True) if not each < LIMIT] == [], (
        differences
    )


def replicas_of(nodes):
    return {"training": {"nodesPerReplica": nodes}}


@pytest.mark.slow
def test_two_ranks_give_the_gradient_of_one(tmp_path, models):
    cases = [
        ("dense", merged(CLIPPED, FOLLOWING), {}),
        ("sliding", {}, replicas_of(1)),
        ("hybrid", {}, OFFLOAD),
        ("experts", merged(LORA, KL), {}),
    ]
    check(tmp_path, models, 2, cases)


@pytest.mark.acceptance
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_layout_gives_the_gradient_of_one_process(tmp_path, models, ranks):
    halves = replicas_of(ranks // 2)
    variants = [
        ({}, {}),
        (merged(CLIPPED, KL), halves),
        (merged(LORA, KL), {}),
        (FOLLOWING, OFFLOAD),
        (merged(LORA, CLIPPED), merged(OFFLOAD, halves)),
    ]
    check(tmp_path, models, ranks, [(name, *variant) for name in ARCHITECTURES for variant in variants])
