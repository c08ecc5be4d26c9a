"""Runs golden cases in a working folder, and reads what they did. As a script, it is a rank of torchrun."""

import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

from safetensors.torch import load_file

from golden import probe
from golden.cases import CASES
from grpo_trainer.train import train
from support.in_process import run_here
from support.local import metrics_of
from support.runs import ROOT

STORED = Path(__file__).parent / "stored"
START, CHECKPOINT = ORIGINS = ("start", "checkpoint")


def working_folder(parent):
    return shutil.copytree(STORED / "inputs", parent / "work")


def folder_of(work, name, origin):
    return work / f"{name}-from-{origin}"


def _prepare(work, name, origin):
    if origin == CHECKPOINT:
        shutil.copytree(STORED / name / "run", folder_of(work, name, origin))


def _train(name, origin):
    folder = folder_of(Path(), name, origin)
    with probe.watching() as seen, probe.draw_margins() as margins:
        run_here(train, folder, CASES[name], 1 if origin == START else 2)
    file = folder / f".seen-{os.environ.get('RANK', 0)}.json"
    file.write_text(json.dumps(seen | {"margins": margins}))


def run_on_one_rank(work, name, origin):
    _prepare(work, name, origin)
    with contextlib.chdir(work):
        _train(name, origin)


def run_on_two_ranks(work, runs):
    """Takes pairs of a name and an origin. Returns the ranks' errors, which end the runs that are left."""
    for name, origin in runs:
        _prepare(work, name, origin)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "golden.running", json.dumps(runs)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, timeout=900)
    errors = "".join(file.read_text() for file in sorted(work.glob("error-*.txt")))
    return (errors or done.stderr) if done.returncode else ""


def has_ended(folder):
    return any(folder.glob(".seen-*.json"))


def seen_in(folder):
    """What all ranks sampled and trained on, in no order, and the metrics."""
    ranks = [json.loads(file.read_text()) for file in folder.glob(".seen-*.json")]
    seen = {key: [entry for rank in ranks for entry in rank[key]] for key in ranks[0]}
    return seen | {"metrics": metrics_of(folder)}


def weight_files(folder):
    """Those of the last export: the model's, and any adapter's."""
    export = max(folder.glob("exports/step-*"))
    files = {"model": export / "model.safetensors", "adapter": export / "adapter/adapter_model.safetensors"}
    return {part: file for part, file in files.items() if file.exists()}


def trained_weights(folder, step=None):
    """Of an export, by default the last: its adapter if it has one, and else the model in all its files."""
    export = folder / f"exports/step-{step:09d}" if step else max(folder.glob("exports/step-*"))
    files = list(export.glob("adapter/*.safetensors")) or list(export.glob("*.safetensors"))
    assert files, export
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def main(runs):
    gc.freeze()  # Accelerate collects garbage for each trainer
    for name, origin in json.loads(runs):
        try:
            _train(name, origin)
        except Exception:
            text = f"{name} from the {origin}: {traceback.format_exc()}"
            Path(f"error-{os.environ['RANK']}.txt").write_text(text)
            raise


if __name__ == "__main__":
    main(sys.argv[1])
