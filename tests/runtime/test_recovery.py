"""Stopping, resuming from another run, and divergence, in one process."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.runtime.failures import describe
from support.in_process import train_here
from support.local import distance, eventually, metrics_of, train, weights_of
from support.runs import ROOT, tiny_manifest

CONSTANT = {"scheduler": "constant", "maxSteps": 8}


def test_sigterm_during_a_generation_saves_the_step_before_and_resumes_exactly(tmp_path, tiny_model):
    spec = {"algorithm": {"iterations": 2}, "training": CONSTANT, "checkpoints": {"every": 100}}
    tokens = []

    def count_tokens(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] == 1:
            tokens.append(1)
            if len(tokens) == 17:  # in the third generation, each of which has 7 such passes
                os.kill(os.getpid(), signal.SIGTERM)

    with torch.nn.modules.module.register_module_forward_pre_hook(count_tokens), pytest.raises(Terminated):
        train_here(tmp_path / "stopped", tiny_model, **spec)
    assert len(tokens) == 17
    assert [path.name for path in tmp_path.glob("stopped/*/step-*")] == ["step-000000004"]
    resumed = train_here(tmp_path / "stopped", tiny_model, attempt=2, **spec)
    assert distance(resumed, train_here(tmp_path / "calm", tiny_model, **spec)) == 0


@pytest.fixture(scope="module")
def source(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("source")
    return folder, train_here(folder, tiny_model, training=CONSTANT, checkpoints={"every": 4})


def test_run_goes_on_from_another_runs_checkpoint(tmp_path, tiny_model, source):
    folder, final = source
    start = {"folder": str(folder), "step": 4}
    assert (
        distance(train_here(tmp_path / "same", tiny_model, training=CONSTANT, resumeFrom=start), final) == 0
    )
    train_here(tmp_path / "slower", tiny_model, training=CONSTANT | {"learningRate": 1e-4}, resumeFrom=start)
    rows = metrics_of(tmp_path / "slower")
    assert [(row["step"], row["learning_rate"]) for row in rows] == [(step, 1e-4) for step in (5, 6, 7, 8)]


@pytest.mark.parametrize(
    ("start", "training", "message"),
    [
        ({"step": 6}, {}, "no whole checkpoint of step 6. It has steps 4, 8"),
        ({}, {"lora": {}}, r"another spec\.training\.lora"),
        ({}, {}, r"raise training\.maxSteps"),
    ],
)
def test_checkpoint_that_cannot_serve_is_explained(tmp_path, tiny_model, source, start, training, message):
    with pytest.raises(RunFailure, match=message):
        train_here(
            tmp_path, tiny_model, training=CONSTANT | training, resumeFrom=start | {"folder": str(source[0])}
        )


def test_weights_that_stop_being_finite_end_the_run_and_are_never_saved(tmp_path, tiny_model):
    passes = []

    def poison(module, inputs, output):
        if isinstance(module, torch.nn.Embedding) and output.requires_grad:
            passes.append(1)
            if len(passes) == 4:
                output.register_hook(lambda gradient: gradient * float("nan"))

    with torch.nn.modules.module.register_module_forward_hook(poison), pytest.raises(RunFailure) as caught:
        train_here(tmp_path, tiny_model, training=CONSTANT)
    failure, report = describe(caught.value, 0), json.loads((tmp_path / "progress.json").read_text())
    assert (failure.reason, failure.is_retryable) == ("Diverged", False)
    assert (report["exports"], report["findings"][0]["sinceStep"]) == ([2], 4)
    assert metrics_of(tmp_path)[-1]["grad_norm"] is None


FULL_DISK = """
import json, os, pathlib, subprocess, sys
import pytest
from support.runs import ROOT
from support.in_process import train_here
from grpo_trainer.runtime.failures import describe

folder, model = map(pathlib.Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2500k", "tmpfs", folder], check=True)
with pytest.raises(OSError) as caught:
    train_here(folder, model)
assert describe(caught.value, 0).reason == "DiskFull"
subprocess.run(["mount", "-o", "remount,size=20m", folder], check=True)
train_here(folder, model, attempt=2)
assert [json.loads(line)["resumedStep"] for line in (folder / "attempts.jsonl").open()] == [0, 2]
"""


@pytest.mark.acceptance
@pytest.mark.skipif(os.geteuid() != 0, reason="a small file system needs root")
def test_full_disk_loses_nothing_that_was_saved(tmp_path, tiny_model):
    command = ["unshare", "--mount", sys.executable, "-c", FULL_DISK, tmp_path, tiny_model]
    assert subprocess.run(command, cwd=ROOT / "tests", timeout=600).returncode == 0


def test_training_goes_on_while_an_export_is_written(tmp_path, tiny_model, monkeypatch):
    flushed_at = []

    def slow_disk(descriptor, fsync=os.fsync):
        if threading.current_thread() is not threading.main_thread() and not flushed_at:
            flushed_at.append(eventually(lambda: len(metrics_of(tmp_path)) > 2, 30))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", slow_disk)
    train_here(tmp_path, tiny_model)
    assert (flushed_at, json.loads((tmp_path / "progress.json").read_text())["exports"]) == ([True], [2, 4])


MOVING_REFERENCE = {
    "algorithm": {"beta": 0.5},
    "trainerArgs": {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.5},
}


def test_reference_model_that_follows_the_policy_resumes_where_it_was(tmp_path, tiny_model):
    calm = train_here(tmp_path / "calm", tiny_model, **MOVING_REFERENCE)
    start = {"folder": str(tmp_path / "calm"), "step": 2}
    assert (
        distance(train_here(tmp_path / "next", tiny_model, **MOVING_REFERENCE, resumeFrom=start), calm) == 0
    )


# Each batch takes longer than the time that may pass between saves.
SLOW_REWARD = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "slow"},
    "data": {
        "slow.py": "import time\n\ndef reward(completions, **_):\n    time.sleep(1)\n"
        "    return [sum(map(str.isalpha, turns[0]['content'])) for turns in completions]\n"
    },
}


@pytest.mark.acceptance
@pytest.mark.parametrize("sharding", ["ZeRO2", "ZeRO3"])
def test_two_pods_agree_on_saves_by_time_and_restore_their_reference_model(tmp_path, tiny_model, sharding):
    spec = MOVING_REFERENCE | {
        "rewards": [{"name": "custom", "function": "slow:reward", "configMap": "slow"}],
        "workers": {"nodes": 2},
        "training": {"sharding": sharding},
        "checkpoints": {"every": 100, "maxIntervalSeconds": 1, "keep": 9},
    }
    calm = train(tmp_path / "calm", SLOW_REWARD, tiny_manifest(tiny_model, **spec))
    saved = [
        sorted(int(path.name[5:]) for path in calm.glob(f"{name}/*-0*"))
        for name in ("checkpoints", "exports")
    ]
    assert saved == [[1, 2, 3, 4], [4]]
    start = {"folder": str(calm), "step": 2}
    resumed = train(tmp_path / "next", SLOW_REWARD, tiny_manifest(tiny_model, **spec, resumeFrom=start))
    assert distance(*(weights_of(folder / "exports/step-000000004") for folder in (calm, resumed))) == 0
