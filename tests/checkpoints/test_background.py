"""What training and a save do to each other, and what a kill does to a save."""

import json
import os
import subprocess
import sys
import threading
from itertools import pairwise
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from checkpoints.launching import is_saving
from golden import running
from golden.cases import CASES
from golden.comparing import distance
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.storage import shares
from grpo_trainer.train import train
from support.in_process import run_here, train_manifest
from support.local import eventually, metrics_of
from support.runs import ROOT, merged, sft_manifest


@pytest.mark.parametrize(("free_bytes", "steps_meanwhile"), [(2**40, 4), (0, 2)])
def test_steps_go_on_during_the_writing_if_there_is_memory_for_a_copy(
    tmp_path, tiny_model, monkeypatch, free_bytes, steps_meanwhile
):
    steps = []

    def slow_disk(*arguments, save=torch.save, **options):
        if is_saving() and not steps:
            if free_bytes:
                eventually(lambda: len(metrics_of(tmp_path)) == 4, 60, pause=0.02)
            else:  # until training has come to wait, within step 3
                eventually(_waits_for_the_save, 60, pause=0.02)
            steps.append(len(metrics_of(tmp_path)))
        save(*arguments, **options)

    monkeypatch.setattr(torch, "save", slow_disk)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_bytes))
    train_manifest(tmp_path, sft_manifest(tiny_model))
    assert steps == [steps_meanwhile]
    # PyTorch's own reader finds the weights of step 2, whose export was copied before step 3 began.
    dcp_to_torch_save(tmp_path / "checkpoints/step-000000002/state", tmp_path / "whole.pt")
    saved, exported = (
        torch.load(tmp_path / "whole.pt"),
        load_file(tmp_path / "exports/step-000000002/model.safetensors"),
    )
    assert all(saved[f"model.{name}"].equal(tensor) for name, tensor in exported.items())


def _waits_for_the_save():
    frame, names = sys._current_frames()[threading.main_thread().ident], []
    while frame:
        names, frame = [*names, frame.f_code.co_name], frame.f_back
    return {"before_weights_move", "wait"} <= set(names)


def test_save_that_takes_long_is_no_stall_while_its_files_come(tmp_path, tiny_model, monkeypatch):
    idle = []
    reporter = Reporter(1, clock=lambda: len(idle))

    def in_a_second(work):
        def slowly(*arguments, **options):
            if is_saving():
                idle.append(reporter.pulse().idle_seconds)
            return work(*arguments, **options)

        return slowly

    monkeypatch.setattr(shares, "FILE_BYTES", 1)
    monkeypatch.setattr(torch, "save", in_a_second(torch.save))
    monkeypatch.setattr(os, "fsync", in_a_second(os.fsync))
    run_here(
        lambda pod, _: train(pod, reporter), tmp_path, sft_manifest(tiny_model, training={"maxSteps": 1}), 1
    )
    assert (len(idle) > 100, max(idle) < 10) == (True, True), idle


@pytest.mark.acceptance
@pytest.mark.parametrize("sharding", ["DDP", "FSDP2"])
def test_kills_at_random_points_of_saves_lose_no_checkpoint(tmp_path, sharding):
    work, training = running.working_folder(tmp_path), {"sharding": sharding, "perDeviceBatchSize": 1}
    spec = {"workers": {"nodes": 2}, "checkpoints": {"every": 1, "keep": 1}}
    document = merged(
        CASES["sft"], {"spec": spec | {"training": training | {"epochs": None, "maxSteps": 40}}}
    )
    command = [sys.executable, "-m", "checkpoints.killing", json.dumps(document), "25"]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-8000:]
    found = json.loads(done.stdout.splitlines()[-1])
    print(found)
    newest = [max(steps, default=0) for steps, _ in found]
    assert all(is_whole for _, is_whole in found)
    assert newest == sorted(newest)
    # Some kills came before their save appeared, and some after.
    assert {later > earlier for earlier, later in pairwise(newest)} == {True, False}
    calm, killed = (running.trained_weights(work / name) for name in ("calm", "killed"))
    assert distance(calm, killed) == 0
