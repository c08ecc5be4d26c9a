"""What every other test here needs of the machine. These take seconds, and name what is missing."""

import os
import subprocess
import sys

import pytest
import torch

from gpu.devices import DEVICE, IS_CPU, need_gpus
from grpo_operator.local.machine import ON_LOOPBACK, gpus

pytestmark = pytest.mark.gpu

ALL_REDUCE = """
import os, sys, torch, torch.distributed as dist

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
device = torch.device("cuda", rank) if sys.argv[1] == "cuda" else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
numbers = torch.full([1 << 22], rank + 1.0, device=device)
dist.all_reduce(numbers)
assert numbers.unique().tolist() == [ranks * (ranks + 1) / 2]
dist.destroy_process_group()
"""


def test_each_gpu_multiplies_in_bfloat16():
    need = f"torch {torch.__version__} cannot use the GPU. It needs a driver for CUDA {torch.version.cuda}"
    assert IS_CPU or torch.cuda.is_available(), need
    # Sums of so few small whole numbers are exact in bfloat16.
    matrix = torch.randint(-1, 2, (128, 128), generator=torch.Generator().manual_seed(0)).float()
    for index in range(1 if IS_CPU else len(gpus(os.environ))):
        if not IS_CPU:
            name = torch.cuda.get_device_name(index)
            assert torch.cuda.get_device_capability(index) >= (8, 0), f"{name} is older than Ampere"
        own = matrix.to(torch.device(DEVICE, index), torch.bfloat16)
        assert (own @ own).float().cpu().equal(matrix @ matrix), f"device {index} gives wrong products"


def test_ranks_add_up_their_numbers(tmp_path):
    need_gpus(2)
    (script := tmp_path / "rank.py").write_text(ALL_REDUCE)
    ranks = 2 if IS_CPU else len(gpus(os.environ))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={ranks}", script, DEVICE]
    done = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
