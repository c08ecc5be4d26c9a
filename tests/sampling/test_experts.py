"""After updates, a real vLLM gives the learner's log-probabilities for a mixture of experts."""

import os

import pytest

from support.architectures import write_architecture
from support.local import metrics_of, train, weights_of
from support.runs import tiny_manifest
from support.vllm import BIN, GAP, spied_pool, spied_sidecar, steps_out_of_sync, train_colocated

pytestmark = [pytest.mark.vllm, pytest.mark.acceptance]

# The smallest that the kernels of vLLM's CPU build take.
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "initializer_range": 0.05}
EXPERTS = {"moe_intermediate_size": 128}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 128}
FAMILIES = {
    "experts": EXPERTS,
    "mixtral": {"sliding_window": None},
    "masked window": SHARED | {"use_sliding_window": False, "layer_types": ["full_attention"] * 2},
}
SHARDED = {"sharding": "FSDP2", "perDeviceBatchSize": 4}
ON_EXPERTS = {"lora": {"rank": 4, "targetModules": ["gate_proj", "up_proj", "down_proj"]}}


@pytest.mark.parametrize(
    ("family", "engine", "training"),
    [
        pytest.param("experts", "Colocated", SHARDED, id="Qwen3 FSDP2 Colocated"),
        pytest.param("experts", "Sidecar", SHARDED | ON_EXPERTS, id="Qwen3 FSDP2 LoRA Sidecar"),
        pytest.param("experts", "Pool", SHARDED, id="Qwen3 FSDP2 Pool"),
        pytest.param("mixtral", "Colocated", {}, id="Mixtral"),
        pytest.param("masked window", "Sidecar", {}, id="Qwen2 with a shared expert"),
    ],
)
def test_vllm_gets_the_weights_of_experts(tmp_path, family, engine, training):
    model = write_architecture(tmp_path / "model", family, **SIZES | FAMILIES[family])
    spec = {"training": training, "workers": {"nodes": 2 if training else 1}}
    if engine == "Colocated":
        folder = train_colocated(tmp_path, tiny_manifest(model, rollout={"engine": engine}, **spec))
    else:
        rollout = spied_sidecar() if engine == "Sidecar" else spied_pool(1)
        env = {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])}
        folder = train(tmp_path, tiny_manifest(model, rollout=rollout, **spec), env=env)
    rows = metrics_of(folder)
    print(f"Mean gaps by step: {[f'{row[GAP]:.1e}' for row in rows]}")
    assert (any(row[GAP] > 0 for row in rows[1:]), steps_out_of_sync(rows)) == (True, [])
    before, after = weights_of(model), weights_of(folder / "exports/step-000000004")
    moved = [(after[name] - before[name]).abs().max() for name in before if ".experts." in name]
    assert min(moved) > 1e-3
