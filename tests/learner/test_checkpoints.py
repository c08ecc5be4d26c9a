"""What the learner restores from a checkpoint."""

import shutil

import pytest

from support.in_process import train_here
from support.local import distance
from support.tiny_model import write_tiny_experts


@pytest.mark.slow
def test_experts_are_resumed_though_they_are_stored_apart_and_loaded_fused(tmp_path):
    model, folder = write_tiny_experts(tmp_path / "model"), tmp_path / "run"
    final = train_here(folder, model)
    for lost in folder.glob("*/step-000000004"):
        shutil.rmtree(lost)
    (folder / "exported.json").unlink()
    assert distance(train_here(folder, model, attempt=2), final) == 0
