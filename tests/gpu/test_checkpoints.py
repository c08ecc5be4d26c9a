"""Checkpoints that are copied from GPUs on a stream of their own, while the next step's kernels run."""

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from golden.comparing import distance
from golden.running import trained_weights
from gpu.devices import on_devices, train
from support.runs import sft_manifest

pytestmark = pytest.mark.gpu

# What bfloat16 may account for, as a share of the update. An optimiser that started anew would be far off.
LIMIT = 0.1


@pytest.mark.parametrize(
    ("training", "before", "after"),
    [
        pytest.param({"sharding": "DDP"}, 1, 1, id="DDP"),
        pytest.param({"sharding": "DDP"}, 2, 1, id="DDP shrinks"),
        pytest.param({"sharding": "FSDP2"}, 2, 1, id="FSDP2 shrinks"),
        pytest.param(
            {"sharding": "FSDP2", "offload": "OptimizerAndParameters"}, 1, 2, id="FSDP2 offloaded grows"
        ),
        pytest.param({"sharding": "ZeRO2"}, 2, 2, id="ZeRO2"),
        pytest.param({"sharding": "ZeRO3", "offload": "Optimizer"}, 1, 1, id="ZeRO3 offloaded"),
    ],
)
def test_checkpoint_holds_its_own_step_and_resumes(tmp_path, model, training, before, after):
    def on(ranks, **spec):
        batch = {"perDeviceBatchSize": 4, "gradientAccumulationSteps": 2 // ranks}
        arguments = {"adam_epsilon": 1e-3}  # with a smaller one, Adam turns rounding noise into whole steps
        document = sft_manifest(model, training=training | batch, trainerArgs=arguments, **spec)
        return on_devices(document, ranks)

    on(after)  # skips before any work, if there are too few GPUs
    calm = train(tmp_path / "calm", on(before))
    if not training["sharding"].startswith("ZeRO"):
        dcp_to_torch_save(calm / "checkpoints/step-000000002/state", tmp_path / "whole.pt")
        saved = torch.load(tmp_path / "whole.pt")
        assert all(
            saved[f"model.{name}"].bfloat16().equal(each) for name, each in trained_weights(calm, 2).items()
        )
    resumed = train(tmp_path / "resumed", on(after, resumeFrom={"folder": str(calm), "step": 2}))
    update = distance(trained_weights(calm, 4), trained_weights(calm, 2))
    assert distance(trained_weights(resumed, 4), trained_weights(calm, 4)) < LIMIT * update
