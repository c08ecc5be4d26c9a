"""Makes several runs in one launch of some ranks. As a script, it is a rank of torchrun."""

import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from golden import probe
from grpo_api.contract import step_folder
from grpo_trainer.runtime.failures import describe
from grpo_trainer.storage.disk import replace_text
from grpo_trainer.storage.run_folder import RunFolder
from grpo_trainer.train import train
from support.in_process import run_here
from support.local import eventually
from support.runs import ROOT

LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


def launch(work, ranks, arguments):
    command = [*LAUNCHER, f"--nproc-per-node={ranks}", "-m", "checkpoints.launching", json.dumps(arguments)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stderr[-8000:]


def copy_up_to(step, source, target):
    """The run as it would be had it been stopped at that step."""
    shutil.copytree(
        source, target, ignore=shutil.ignore_patterns(".seen-*", "exported.json", "progress.json")
    )
    for saved in target.glob("*/step-*"):
        if saved.is_dir() and saved.name > step_folder(step):
            shutil.rmtree(saved)


def _make_second_rank_late(note):
    """The first may not wait for it in a collective of the default group, which on GPUs has a time-out."""
    calls = torch.distributed.group.WORLD._get_sequence_number_for_group
    if os.environ["RANK"] == "0":
        threading.Timer(0.5, lambda before: replace_text(note, str(calls() - before)), [calls()]).start()
    else:
        eventually(note.exists, 60, pause=0.02)
        assert note.read_text() == "0", "the first rank has gone on without this one"


def _as_from_a_store(folder, checkpoint, later, local_copy=RunFolder.local_copy):
    """Each rank sees only the files that it has asked for."""
    whole = local_copy(folder, checkpoint, later)
    own = Path(f"{folder.root}-seen-by-{os.environ['RANK']}")

    def download(names):
        for name in names:
            (own / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(whole.path / name, own / name)

    def download_later(names, count=itertools.count()):  # noqa: B008
        download(names)
        if os.environ["WORLD_SIZE"] == "2":
            _make_second_rank_late(Path(f"{folder.root}-calls-{next(count)}"))

    download(["complete.json", *(name for name in whole.sizes if not later(name))])
    return replace(whole, path=own, download=download_later)


def is_saving():
    return threading.current_thread().name == "save"


def _late_copies(virtual_memory=psutil.virtual_memory):
    """A save looks at the memory before it copies. Steps that did not wait for it would spoil the copy."""
    if is_saving():
        time.sleep(0.3)
    return virtual_memory()


def _break_saves(patch, rank, where, number):
    module, name = {"write": (torch, "save"), "flush": (os, "fsync")}[where]

    def broken(*arguments, sound=getattr(module, name), **options):  # noqa: B008
        if is_saving() and int(os.environ["RANK"]) == rank:
            raise OSError(number, os.strerror(number))
        return sound(*arguments, **options)

    patch.setattr(module, name, broken)


def main(runs):
    """Each run is a folder, a manifest and the number of its attempt, and then any fault of its saves."""
    gc.freeze()  # Accelerate collects garbage for each trainer
    for folder, document, attempt, *fault in json.loads(runs):
        print(f"Starting {folder}", file=sys.stderr)
        with probe.watching() as seen, pytest.MonkeyPatch.context() as patch:
            patch.setattr(RunFolder, "local_copy", _as_from_a_store)
            patch.setattr(psutil, "virtual_memory", _late_copies)
            if fault:
                _break_saves(patch, *fault)
            with pytest.raises((OSError, RuntimeError)) if fault else nullcontext() as raised:
                run_here(train, Path(folder), document, attempt)
        if raised:
            failure = describe(raised.value, 0)
            seen = {"failures": [(failure.reason, failure.message)]}
        Path(folder, f".seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
