"""Each FSDP2 layout moves the weights as one plain process does. With plain descent that is the gradient."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from grpo_api.validation import parse_run
from grpo_cli.on_cpu import on_cpu
from learner.fsdp_ranks import DESCENT, take_steps
from support.architectures import write_architecture
from support.in_process import train_manifest
from support.local import metrics_of, weights_of
from support.runs import ROOT, manifest, merged, sft_manifest, tiny_manifest

LIMIT = 1e-4
FSDP = {"training": {"sharding": "FSDP2"}}
LORA = {"training": {"lora": {"rank": 3}}}
KL = {"algorithm": {"beta": 0.5}}
OFFLOAD = {"training": {"offload": "OptimizerAndParameters"}}
CLIPPED = {"training": {"maxGradNorm": 0.05, "gradientCheckpointing": False, "weightDecay": 0.1}}
FOLLOWING = KL | {"trainerArgs": {"sync_ref_model": True, "ref_model_sync_steps": 1}}

ARCHITECTURES = ("dense", "sliding", "hybrid", "experts")
# No number of ranks divides the vocabulary or the experts, and one of four ranks gets no expert.
UNEVEN = {"dense": {"tie_word_embeddings": True}, "experts": {"num_experts": 3}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    for name in ARCHITECTURES:
        write_architecture(folder / name, name, vocab_size=101, **UNEVEN.get(name, {}))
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
        assert found["written"] < 0.7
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


@pytest.mark.acceptance
def test_other_families_and_adapters(tmp_path, models):
    """Some of these are stored under other names than they are loaded by, and two have a vision tower."""
    names = ("mixtral", "hybrid experts with images", "alternating with images")
    for name in names:
        write_architecture(models / name, name)
    decayed = {"training": {"weightDecay": 0.1}}
    on_embedding = {"training": {"lora": {"rank": 2, "targetModules": ["embed_tokens", "q_proj"]}}}
    reentrant = LORA | {"trainerArgs": {"gradient_checkpointing_kwargs": {"use_reentrant": True}}}
    cases = [(name, decayed, {}) for name in names] + [("dense", on_embedding, {}), ("dense", reentrant, {})]
    check(tmp_path, models, 2, cases)
    for number, name in enumerate(names):
        stored, exported = (
            {
                key: value.shape
                for file in each.glob("*.safetensors")
                for key, value in load_file(file).items()
            }
            for each in (models / name, tmp_path / str(number) / "export")
        )
        assert exported == stored


@pytest.mark.acceptance
def test_whole_runs_end_where_those_of_one_process_do(tmp_path, models):
    """With the sampler in the learner's process, which gathers the model for each batch."""
    on_one = {"training": {"maxSteps": 3, "perDeviceBatchSize": 4, "gradientAccumulationSteps": 4}}
    on_two = merged(on_one, {"training": {"sharding": "FSDP2", "gradientAccumulationSteps": 2}})
    runs = [
        (tiny_manifest, "experts", merged(DESCENT, KL)),
        (tiny_manifest, "dense", merged(DESCENT, merged(LORA, KL))),
        (sft_manifest, "sliding", merged(DESCENT, CLIPPED)),
        (sft_manifest, "hybrid", merged(DESCENT, LORA)),
    ]
    in_16_bits = {"model": {"dtype": "bfloat16"}, "training": {"learningRate": 1e-6}}
    cases = [make(models / name, **merged(spec, on_two)) for make, name, spec in runs]
    # This model samples through Transformers' `generate`, whose draws depend on the ranks.
    launch(tmp_path, 2, [*cases, tiny_manifest(models / "hybrid", **merged(on_two, in_16_bits))])
    for number, (make, name, spec) in enumerate(runs):
        train_manifest(alone := tmp_path / f"alone-{number}", make(models / name, **merged(spec, on_one)))
        exports = (each / "exports/step-000000003" for each in (alone, tmp_path / str(number)))
        assert relative_difference(models / name, *exports) < LIMIT, (make, name)
    assert 0 < max(row["grad_norm"] for row in metrics_of(tmp_path / str(len(runs)))) < 100


@pytest.mark.acceptance
def test_lone_rank_can_offload(tmp_path, models):
    launch(tmp_path, 1, [(str(models / "dense"), merged(FSDP, OFFLOAD))])
    take_steps(tmp_path / "alone", models / "dense", {})
    assert relative_difference(models / "dense", tmp_path / "alone/export", tmp_path / "0/export") < LIMIT


def test_laptop_runs_any_layout_as_one_process_with_the_same_batch():
    layout = merged(merged(FSDP, OFFLOAD), {"training": {"nodesPerReplica": 2, "contextParallel": 2}})
    run = parse_run(manifest(workers={"nodes": 4, "gpus": 8}, **layout), "test")
    spec = on_cpu(run, "test").spec
    assert (spec.training.sharding, spec.workers.world_size, spec.batch_size) == (
        "DDP",
        1,
        run.spec.batch_size,
    )
