"""Measures a step's activation memory as sequences grow, packed and split, beside TRL's padded micro-batch.

python benchmarks/long_sequences.py [TOKENS [FAMILY ...]]

The figure is the most that a rank's resident memory rises during a step of the real learner. It needs Linux.
"""

import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from grpo_trainer.core.batch import MicroBatch, TokenSequence, Update
from learner.plain_gradients import learner_of, spec_of
from support.architectures import write_architecture

SIZES = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "vocab_size": 1024}
FAMILIES = {
    "dense": {},
    "sliding": {"sliding_window": 512},
    "hybrid": {"linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "experts": {"moe_intermediate_size": 256},
}
# By the number of ranks.
LAYOUTS: dict[int, dict[str, Any]] = {
    1: {"padded": {"update": {"packed": False, "maxTokens": None}}, "packed": {}},
    2: {"split over 2": {"training": {"contextParallel": 2}}},
    4: {"split over 4": {"training": {"contextParallel": 4}}},
}


def kibibytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def update_of(tokens: int) -> Update[Any]:
    """One prompt of an eighth of the tokens, with a completion that fills the rest and one of a quarter."""
    ids = np.random.default_rng(0).integers(3, SIZES["vocab_size"], tokens, np.int32)
    prompt, sequences = ids[: tokens // 8], []
    for completion in (ids[tokens // 8 :], ids[: tokens // 4]):
        weights = np.full(len(completion), 1 / tokens, np.float32)
        sequences.append(TokenSequence(prompt, completion, weights, np.ones(1, np.float32), 0 * weights))
    return Update([MicroBatch(sequences, 1)], 1)


def rise_of(learner: Any, tokens: int) -> float:
    """In MiB, on the rank where it is largest."""
    update = update_of(tokens)
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = kibibytes("VmRSS")
    learner.step(update)
    return float(max(learner.network.ranks.gather([kibibytes("VmHWM") - before])) / 1024)


def measure(folder: Path, tokens: int, families: list[str]) -> None:
    torch.distributed.destroy_process_group = lambda *_: None  # the next learner needs it
    ranks = int(os.environ["WORLD_SIZE"])
    for family in families:
        for layout, changes in LAYOUTS[ranks].items():
            learner, _ = learner_of(spec_of(folder / family, ranks, changes), folder)
            rise_of(learner, 1024)  # the libraries' own buffers
            rises = [rise_of(learner, each) for each in (tokens, 4 * tokens)]
            if os.environ["RANK"] == "0":
                (folder / f"{family}-{layout}.json").write_text(json.dumps(rises))


def main(tokens: int, families: list[str]) -> None:
    # With a fixed threshold, glibc gives each tensor's memory back as soon as it is freed.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "16384", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        for family in families:
            write_architecture(Path(folder, family), family, **SIZES | FAMILIES[family])
        for ranks in LAYOUTS:
            command = [*launcher, f"--nproc-per-node={ranks}", __file__, str(tokens), *families]
            subprocess.run(command, env=env | {"MODELS": folder}, check=True)
        print(f"MiB on a rank at {tokens} and {4 * tokens} tokens, and their ratio")
        for family in families:
            for layout in (name for each in LAYOUTS.values() for name in each):
                short, long = json.loads(Path(folder, f"{family}-{layout}.json").read_text())
                print(f"{family:8} {layout:13} {short:6.0f} {long:6.0f} {long / short:5.2f}")


if __name__ == "__main__":
    chosen = int(sys.argv[1]) if sys.argv[1:] else 2048, sys.argv[2:] or list(FAMILIES)
    if "RANK" in os.environ:
        measure(Path(os.environ["MODELS"]), *chosen)
    else:
        main(*chosen)
