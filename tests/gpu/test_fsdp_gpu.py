"""What FSDP2 does only on GPUs: NCCL, bfloat16 passes over float32 shards, and offload to pinned memory."""

import pytest

from gpu.devices import need_gpus, on_devices, train
from gpu.test_runs import LORA, SLEEPING, assert_vllm_kept_up, last_export
from learner.test_fsdp import relative_difference
from support.runs import merged, sft_manifest, tiny_manifest
from support.tiny_model import write_tiny_experts

pytestmark = pytest.mark.gpu

FSDP = {"sharding": "FSDP2"}
OFFLOADED = FSDP | {"offload": "OptimizerAndParameters"}


@pytest.mark.parametrize(
    ("ranks", "training"),
    [(1, OFFLOADED), (2, FSDP), (2, OFFLOADED), (2, OFFLOADED | LORA)],
    ids=["1 rank offloaded", "2 ranks", "2 ranks offloaded", "2 ranks offloaded LoRA"],
)
def test_gradient_is_that_of_ddp(tmp_path, model, ranks, training):
    descent = {"learningRate": 0.3, "maxGradNorm": 0.5, "gradientAccumulationSteps": 2, "maxSteps": 2}
    exports = []
    for name, layout in (("ddp", {"sharding": "DDP", "offload": "None"}), ("fsdp", {})):
        document = sft_manifest(model, training=descent | training | layout, trainerArgs={"optim": "sgd"})
        in_float32 = merged(on_devices(document, ranks), {"spec": {"model": {"dtype": "float32"}}})
        (tmp_path / name).mkdir()
        exports.append(last_export(train(tmp_path / name, in_float32)))
    assert relative_difference(model, *exports) < 1e-4


@pytest.mark.parametrize(
    ("rollout", "training", "arguments"),
    [
        pytest.param({"engine": "Sidecar"}, OFFLOADED | LORA, {}, id="Sidecar offloaded LoRA"),
        pytest.param({"engine": "Pool", "pool": {"replicas": 1}}, FSDP, {}, id="Pool"),
        pytest.param(
            {"engine": "Colocated", "tensorParallel": 2}, OFFLOADED, SLEEPING, id="Colocated asleep"
        ),
    ],
)
def test_vllm_gets_the_sharded_weights_of_experts(tmp_path, rollout, training, arguments):
    need_gpus(2, or_cpu=not arguments)
    experts = write_tiny_experts(tmp_path / "model")
    document = tiny_manifest(experts, rollout=rollout, training=training, trainerArgs=arguments)
    assert_vllm_kept_up(train(tmp_path, on_devices(document, 2, int(not arguments))), experts)


def test_replicas_on_two_nodes_learn_as_one_does(tmp_path, model):
    need_gpus(4, or_cpu=False)
    exports = []
    for name, nodes in (("one", 2), ("two", 1)):
        training = FSDP | {"nodesPerReplica": nodes, "gradientAccumulationSteps": 2, "learningRate": 0.3}
        spec = {"workers": {"nodes": 2, "gpus": 2}, "training": training, "trainerArgs": {"optim": "sgd"}}
        (tmp_path / name).mkdir()
        document = merged(sft_manifest(model, **spec), {"spec": {"model": {"dtype": "float32"}}})
        exports.append(last_export(train(tmp_path / name, document)))
    assert relative_difference(model, *exports) < 1e-4
