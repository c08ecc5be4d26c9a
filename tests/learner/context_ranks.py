"""A rank of torchrun, which trains under many layouts. Rank 0 holds each to one plain process."""

import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from learner.plain_gradients import our_steps, plain_steps, relative_difference, spec_of
from support.in_process import train_manifest
from support.runs import ROOT


def on_ranks(folder, ranks, cases=(), manifests=()):
    """A case is a model's folder with changes to the spec. Manifests are run in folders 0, 1 and so on."""
    (folder / "cases.json").write_text(json.dumps([cases, manifests], default=str))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", "-m", "learner.context_ranks", folder]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, "".join(re.findall(r"\[rank0\].*\n", done.stderr)) or done.stderr
    return json.loads((folder / "found.json").read_text())


def main(folder):
    torch.distributed.destroy_process_group = lambda: None  # the next case needs it
    gc.freeze()  # Accelerate collects garbage for each learner
    cases, manifests = json.loads((folder / "cases.json").read_text())
    found, is_first = [], os.environ["RANK"] == "0"
    for model_dir, changes in cases:
        spec = spec_of(model_dir, int(os.environ["WORLD_SIZE"]), changes)
        start, ours, metrics, packing = our_steps(spec, folder)
        if is_first:
            plain, losses = plain_steps(spec, start)
            assert packing.shares_prompts
            found.append([relative_difference(start, ours, plain), [row["loss"] for row in metrics], losses])
    for number, document in enumerate(manifests):
        train_manifest(folder / str(number), document)
    if is_first:
        (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
