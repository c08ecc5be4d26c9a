"""Passes that two GPUs share, over NCCL and in bfloat16, against the same step with whole passes."""

import pytest

from gpu.devices import need_flash_attention, on_devices, train
from support.architectures import write_architecture
from support.local import metrics_of
from support.runs import sft_manifest, tiny_manifest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize(
    ("kind", "name", "sharding"),
    [
        (tiny_manifest, "sliding", "DDP"),
        (tiny_manifest, "experts", "FSDP2"),
        (sft_manifest, "hybrid", "FSDP2"),
        (sft_manifest, "dense", "ZeRO3"),
    ],
    ids=["sliding", "experts", "hybrid", "dense"],
)
def test_a_split_step_is_the_whole_one(tmp_path, kind, name, sharding, attention):
    if attention != "sdpa":
        need_flash_attention()
    model = write_architecture(tmp_path / "model", name, head_dim=64, initializer_range=0.05)
    sampled = {"rollout": {"engine": "Transformers"}} if kind is tiny_manifest else {}

    def first_step(size):
        (folder := tmp_path / str(size)).mkdir()
        training = {"sharding": sharding, "contextParallel": size, "maxSteps": 1}
        document = kind(model, training=training, **sampled)
        document["spec"]["model"]["attention"] = attention
        (row,) = metrics_of(train(folder, on_devices(document, ranks=2)))
        return [row["entropy"], row.get("grad_norm", 1), row.get("aux_loss", 1)]

    assert first_step(2) == pytest.approx(first_step(1), rel=0.03)
