"""Resuming runs no code that is in a checkpoint."""

import json
import os
from pathlib import Path

import pytest
import torch

from grpo_operator.local.folders import load_run
from grpo_trainer import train
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.retriever import train as retriever_train
from grpo_trainer.storage.safe_loading import data_only
from support.in_process import run_here
from support.local import condition, metrics_of, status_of
from support.local import train as grpo_run
from support.runs import tiny_manifest


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path.absolute())

    def __reduce__(self):
        return os.mkdir, (self.path,)


def plant(checkpoint, pattern):
    """Returns the folder that exists once that file's code has run. The checkpoint still counts as whole."""
    marker, sign = json.loads((checkpoint / "complete.json").read_text()), checkpoint.parents[2] / "ran"
    files = list(checkpoint.glob(pattern))
    assert files
    for file in files:
        torch.save({"state": MakesAFolder(sign)}, file)
        marker["sizes"][str(file.relative_to(checkpoint))] = file.stat().st_size
    (checkpoint / "complete.json").write_text(json.dumps(marker))
    return sign


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("sft", "optimizer.pt"),
        ("sft", "rng_state.pth"),
        ("retriever", "learner.pt"),
        pytest.param("lora", "scheduler.pt", marks=pytest.mark.slow),
    ],
)
def test_file_with_code_is_refused(samples, name, file):
    sign = plant(Path(name, "checkpoints/step-000000002"), file)
    trainer = retriever_train if name == "retriever" else train
    with pytest.raises(RunFailure, match=r"step-000000002 would call \w+\.mkdir") as raised:
        run_here(trainer.train, Path(name), load_run(Path(name)).to_json(), 2)
    assert (raised.value.reason, sign.exists()) == ("UnsafeCheckpoint", False)


class ByName:
    """Pickles as the member of an enum does on Debian 12's Python."""

    def __init__(self, owner, name):
        self.arguments = owner, name

    def __reduce__(self):
        return getattr, self.arguments


def test_shard_may_name_its_stage_and_no_other_attribute(tmp_path):
    from deepspeed.runtime.zero.config import ZeroStageEnum

    def loaded(owner, name):
        torch.save(ByName(owner, name), tmp_path / "shard.pt")
        with data_only(tmp_path, is_sharded=True):
            return torch.load(tmp_path / "shard.pt")

    assert loaded(ZeroStageEnum, "weights") is ZeroStageEnum.weights
    for owner, name in [(ZeroStageEnum, "__class__"), ([], "append")]:
        with pytest.raises(RunFailure, match="would call getattr"):
            loaded(owner, name)


def test_library_that_asks_for_code_gets_none_and_users_code_afterwards_may(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(MakesAFolder(sign := tmp_path / "ran"), file := tmp_path / "state.pt")
    with pytest.raises(RunFailure), data_only(tmp_path):
        torch.load(file, weights_only=False)
    assert not sign.exists()
    torch.load(file, weights_only=False)
    assert (sign.exists(), os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]) == (True, "1")


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("dtype", "training"),
    [
        ("float32", {"sharding": "ZeRO2", "offload": "Optimizer"}),
        ("bfloat16", {"sharding": "ZeRO3", "offload": "OptimizerAndParameters", "lora": {"rank": 2}}),
    ],
    ids=["ZeRO2", "ZeRO3"],
)
def test_deepspeeds_shards_resume_unless_they_hold_code(tmp_path, tiny_model, dtype, training):
    document = tiny_manifest(tiny_model, model={"dtype": dtype}, training=training)
    first = grpo_run(tmp_path / "first", document)
    document["spec"]["resumeFrom"] = {"folder": str(first), "step": 2}
    assert [row["step"] for row in metrics_of(grpo_run(tmp_path / "second", document))] == [3, 4]
    pattern = "*/*optim_states.pt" if training["sharding"] == "ZeRO2" else "*/*model_states.pt"
    sign = plant(first / "checkpoints/step-000000002", pattern)
    failed = condition(status_of(grpo_run(tmp_path / "third", document, exits=1)), "Failed")
    assert (sign.exists(), failed["reason"]) == (False, "UnsafeCheckpoint")
