"""Large models: their sizes, the examples for them, and the layout that is named when one does not fit."""

import re

import pytest
import torch
import transformers
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from peft import get_peft_model

from grpo_api.training import Lora, Model
from grpo_api.validation import parse_run
from grpo_trainer.learner.config import lora_config
from grpo_trainer.preflight import disk
from grpo_trainer.preflight.memory import check_memory
from grpo_trainer.preflight.model import read_architecture
from grpo_trainer.preflight.parallelism import check_parallelism
from grpo_trainer.preflight.skeleton import shape_of
from preflight.checking import troubles
from support.architectures import model_of
from support.runs import ROOT, manifest, merged, sft_manifest

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
_DENSE = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
_DENSE |= {"num_attention_heads": 64, "num_key_value_heads": 8}
_EXPERTS = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "num_experts": 128}
_EXPERTS |= {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts_per_tok": 8}
CONFIGS = {"qwen3-32b": ("qwen3", _DENSE), "qwen3-30b-a3b": ("qwen3_moe", _EXPERTS)}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    found = {}
    for name, (kind, sizes) in CONFIGS.items():
        transformers.AutoConfig.for_model(kind, **_QWEN3, **sizes).save_pretrained(
            folder := tmp_path_factory.mktemp(name)
        )
        found[name] = read_architecture(Model(name=name), folder).shape
    return found


def batches_of(document):
    """The sequences of a step, and those that are sampled together."""
    spec = parse_run(document, "test").spec
    on_rank = spec.training.per_device_batch_size * spec.training.gradient_accumulation_steps
    return spec.workers.world_size * on_rank, getattr(spec, "batch_size", None)


def checks_of(document, shape, length=32768):
    return check_memory(parse_run(document, "test").spec, shape, length)


@pytest.mark.parametrize(("name", "billions"), [("qwen3-32b", 32.8), ("qwen3-30b-a3b", 30.5)])
def test_examples_fit_the_gpus_that_they_name(shapes, name, billions):
    document, shape = yaml.safe_load((ROOT / f"examples/{name}.yaml").read_text()), shapes[name]
    spec = parse_run(document, name).spec
    assert (round(shape.parameters / 1e9, 1), spec.max_sequence_tokens) == (billions, 32768)
    volume = disk.check_disk(spec, disk.estimate(spec, shape, 10, 2 * shape.parameters, 0), None)
    assert troubles([*checks_of(document, shape), *check_parallelism(spec, shape), volume]) == []
    on_one_node = merged(document, {"spec": {"workers": {"nodes": 1}, "training": {"nodesPerReplica": None}}})
    assert checks_of(on_one_node, shape)[0].reason == "OutOfMemory"


@pytest.mark.parametrize("family", ["experts", "mixtral", "hybrid experts"])
@pytest.mark.parametrize("targets", [None, ["q_proj"], ["gate_proj", "up_proj", "w1", "w3", "o_proj"]])
def test_adapters_on_experts_are_counted_as_peft_makes_them(family, targets):
    with torch.device("meta"):
        model, lora = model_of(family), Lora(rank=4, targetModules=targets)
        counted = shape_of(model, model.config).adapter_parameters(lora)
        made = get_peft_model(model, lora_config(lora)).get_nb_trainable_parameters()[0]
    assert counted == pytest.approx(made, rel=0.1)  # the routers' adapters are left out


@settings(derandomize=True, max_examples=30, deadline=None, database=None, phases=[Phase.generate])
@given(
    name=st.sampled_from(list(CONFIGS)),
    is_sft=st.booleans(),
    nodes=st.sampled_from([1, 2, 6]),
    gpus=st.sampled_from([1, 4, 8]),
    memory=st.sampled_from(["48Gi", "80Gi"]),
    training=st.sampled_from(
        [
            {},
            {"sharding": "ZeRO2"},
            {"sharding": "FSDP2", "nodesPerReplica": 1},
            {"gradientCheckpointing": False},
        ]
    ),
    dtype=st.sampled_from(["bfloat16", "float16"]),
)
def test_layout_that_is_named_is_valid_and_fits_with_the_same_batch(
    shapes, name, is_sft, nodes, gpus, memory, training, dtype
):
    spec = {"workers": {"nodes": nodes, "gpus": gpus}, "preflight": {"gpuMemory": memory}}
    spec |= {"model": {"dtype": "bfloat16" if "nodesPerReplica" in training else dtype}}
    spec |= {"training": training | {"perDeviceBatchSize": 4, "gradientAccumulationSteps": 8}}
    pool = {"engine": "Pool", "pool": {"replicas": 1}, "maxCompletionTokens": 31744}
    sampling = {"rollout": pool, "trainerArgs": {"steps_per_generation": 16}}
    document = sft_manifest(**spec) if is_sft else manifest(**spec, **sampling)
    first = checks_of(document, shapes[name])[0]
    assert first.reason == "OutOfMemory"
    changed = merged(document, {"spec": yaml.safe_load(re.search(r"With (\{.*\}) in", first.message)[1])})
    assert checks_of(changed, shapes[name])[0].level == "Passed"
    assert batches_of(changed) == batches_of(document)


def test_long_sequences_are_split_before_anything_is_offloaded(shapes):
    spec = {"workers": {"nodes": 2, "gpus": 8}, "rollout": {"engine": "Pool", "pool": {"replicas": 1}}}
    (message, _) = (check.message for check in checks_of(manifest(**spec), shapes["qwen3-32b"]))
    assert "With {training: {sharding: FSDP2, contextParallel: 2}} in spec" in message


def test_what_is_offloaded_must_fit_the_pod(shapes):
    workers = {"gpus": 8, "resources": {"limits": {"memory": "256Gi"}}}
    training = {"sharding": "FSDP2", "offload": "OptimizerAndParameters", "perDeviceBatchSize": 1}
    on_gpu, on_host = checks_of(sft_manifest(workers=workers, training=training), shapes["qwen3-32b"], 4096)
    assert (on_gpu.level, on_host.level, "488" in on_host.message) == ("Passed", "Warning", True)
    (unshared,) = checks_of(sft_manifest(workers=workers), shapes["qwen3-32b"], 16384)
    assert ("workers: {nodes: 2}" in unshared.message, "offload" in unshared.message) == (True, False)


@pytest.mark.parametrize("arguments", [{"top_entropy_quantile": 0.2}, {"entropy_coef": 0.01}])
def test_loss_that_needs_trls_micro_batches_is_sized_by_them(shapes, arguments):
    spec = {"workers": {"nodes": 4, "gpus": 8}, "training": {"sharding": "FSDP2", "perDeviceBatchSize": 8}}
    spec |= {"rollout": {"engine": "Pool", "pool": {"replicas": 1}}}
    packed, coupled, unpacked = (
        checks_of(manifest(**spec, **changes), shapes["qwen3-32b"], 8192)[0]
        for changes in ({}, {"trainerArgs": arguments}, {"update": {"packed": False}})
    )
    assert (packed.level, coupled.reason, coupled.message) == ("Passed", "OutOfMemory", unpacked.message)
    assert "{training: {perDeviceBatchSize: 4, gradientAccumulationSteps: 2}}" in coupled.message
