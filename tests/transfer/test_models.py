"""What a mirror's folder holds, for each kind of model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_api.contract import ADAPTERS_FILE
from grpo_trainer.engines.vllm_worker import merged
from grpo_trainer.storage.weights import size_in_bytes
from grpo_trainer.transfer.source import WeightSource
from support.runs import ROOT
from support.tiny_model import CHAT_TEMPLATE, write_tiny_experts, write_tiny_model
from transfer.link import bits_in, bits_of, linked, nudge

TOKENS = torch.arange(3, 20)[None]
MODELS = {
    "tied": write_tiny_model,
    "untied": lambda folder: write_tiny_model(folder, tie_word_embeddings=False),
    "experts": write_tiny_experts,
}


@pytest.mark.parametrize("shard_bytes", [2**30, 2**16], ids=["one file", "shards"])
@pytest.mark.parametrize("kind", MODELS)
def test_mirror_follows_the_learner_bit_for_bit_and_loads_as_a_model(tmp_path, kind, shard_bytes):
    start, folder = MODELS[kind](tmp_path / "start"), tmp_path / "mirror"
    model = AutoModelForCausalLM.from_pretrained(start)
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", start, shard_bytes=shard_bytes)
    with linked(source) as link:
        mirror = link.mirror(folder)
        for version in (7, 8, 12):
            nudge(model)
            promised = source.publish(version)
            assert (link.pull(mirror), link.sent_bytes) == (version, promised)
            assert bits_in(folder) == bits_of(model)
        assert link.whole_files == []
        assert 0 < promised < size_in_bytes(model, torch.bfloat16) / 10
    assert bits_in(folder).keys() == bits_in(start).keys()
    loaded = AutoModelForCausalLM.from_pretrained(folder)
    assert (loaded.dtype, bits_of(loaded)) == (torch.bfloat16, bits_of(model))
    assert AutoTokenizer.from_pretrained(folder).chat_template == CHAT_TEMPLATE


def test_bits_count_and_not_values(tmp_path, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    source, values = (
        WeightSource(model, torch.bfloat16, tmp_path / "source", tiny_model),
        model.model.norm.weight,
    )
    values.data[:2] = torch.tensor([0.0, torch.nan])
    source.publish(0)
    assert source.publish(1) == 0
    with linked(source) as link:
        link.pull(mirror := link.mirror(tmp_path / "mirror"))
        values.data[0] = -0.0
        assert source.publish(2) > 0
        assert (link.pull(mirror), link.whole_files) == (2, [])
    assert bits_in(tmp_path / "mirror") == bits_of(model)


def test_large_tensors_and_buffers_of_any_size_and_type_arrive(tmp_path, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    model.large = torch.nn.Parameter(torch.randn(2**22 + 1))
    buffers = {"flags": torch.ones(3, dtype=torch.bool), "count": torch.tensor(1), "none": torch.ones(0)}
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", tiny_model)
    source.publish(0)
    with linked(source) as link:
        link.pull(mirror := link.mirror(tmp_path / "mirror"))
        nudge(model)
        model.large.data[-1], model.flags[2], model.count = 5, False, torch.tensor(2**40)
        source.publish(1)
        assert (link.pull(mirror), link.whole_files) == (1, [])
    assert bits_in(tmp_path / "mirror") == bits_of(model)


def test_file_goes_whole_when_nearly_all_of_it_changes(tmp_path, tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    source = WeightSource(model, torch.float32, tmp_path / "source", tiny_model)
    source.publish(0)
    with linked(source) as link:
        link.pull(mirror := link.mirror(tmp_path / "mirror"))
        nudge(model, share=1)
        assert source.publish(1) == (tmp_path / "mirror/model.safetensors").stat().st_size
        assert (link.pull(mirror), link.whole_files, len(link.sent)) == (1, ["model.safetensors"], 1)
    assert bits_in(tmp_path / "mirror") == bits_of(model, torch.float32)


def test_lora_sends_its_frozen_weights_once_and_then_only_its_factors(tmp_path, tiny_model):
    base, folder = AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path / "mirror"
    frozen, model = bits_of(base), get_peft_model(base, LoraConfig(target_modules="all-linear"))
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", tiny_model)
    with linked(source) as link:
        mirror = link.mirror(folder)
        for version in range(2):
            nudge(model, share=1)
            promised = source.publish(version)
            assert (link.pull(mirror), link.sent_bytes) == (version, promised)
        assert [name for _, name, _ in link.sent] == [ADAPTERS_FILE]
    assert bits_in(folder) == frozen
    found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    found.load_state_dict(dict(merged(folder, torch.device("cpu"))), strict=False)
    torch.testing.assert_close(found(TOKENS).logits, model(TOKENS).logits, atol=0.02, rtol=0)


def test_adapters_that_cannot_be_sent_as_factors_are_merged(tmp_path):
    start = write_tiny_experts(tmp_path / "start")
    config = LoraConfig(target_modules=["q_proj"], target_parameters=["mlp.experts.down_proj"])
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(start), config)
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", start)
    with linked(source) as link:
        mirror = link.mirror(tmp_path / "mirror")
        for version in range(2):
            nudge(model)
            source.publish(version)
            link.pull(mirror)
            assert bits_in(tmp_path / "mirror") == bits_of(model)
    assert not (tmp_path / "mirror" / ADAPTERS_FILE).exists()


def test_description_brings_the_models_code_and_none_of_its_old_weights(tmp_path, tiny_model):
    start, folder = shutil.copytree(tiny_model, tmp_path / "start"), tmp_path / "mirror"
    model = AutoModelForCausalLM.from_pretrained(start)
    config = json.loads((start / "config.json").read_text()) | {"auto_map": {"AutoModel": "own.Model"}}
    (start / "parts").mkdir()
    wanted = {
        "config.json": json.dumps(config),
        "own.py": "from .parts import a",
        "parts/a.py": "",
        "a b.txt": "",
    }
    stale = [
        "model.safetensors.index.json",
        "model-2.safetensors",
        "pytorch_model.bin",
        "train.py",
        ".own.json",
    ]
    for name, text in (wanted | dict.fromkeys(stale, "{}")).items():
        (start / name).write_text(text)
    source = WeightSource(model, torch.bfloat16, tmp_path / "source", start)
    source.publish(0)
    with linked(source) as link:
        link.pull(link.mirror(folder))
    found = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    assert found == {file.name for file in tiny_model.iterdir()} | wanted.keys()


def test_rank_without_a_folder_publishes_nothing(tiny_model):
    source = WeightSource(AutoModelForCausalLM.from_pretrained(tiny_model), torch.bfloat16, None, tiny_model)
    assert [source.publish(version) for version in range(2)] == [0, 0]


@pytest.mark.acceptance
def test_two_ranks_of_zero3_publish_what_an_unsharded_model_holds(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "transfer.zero3_rank", tmp_path]
    for kind in ("tied", "experts"):
        MODELS[kind](tmp_path / kind / "start")
    env = {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    for kind in ("tied", "experts"):
        assert bits_in(tmp_path / kind / "sharded") == bits_in(tmp_path / kind / "whole") != {}
    adapters = [(tmp_path / "tied" / name / ADAPTERS_FILE).read_bytes() for name in ("sharded", "whole")]
    assert adapters[0] == adapters[1]
