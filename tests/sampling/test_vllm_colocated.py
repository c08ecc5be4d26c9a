"""The Colocated engine with a real vLLM, and no trainer."""

import os
import subprocess

import pytest

from support.runs import ROOT
from support.vllm import BIN, require_vllm

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.acceptance), 2])
def test_ranks_that_share_an_engine_get_their_own_answers_from_the_newest_weights(tiny_model, ranks):
    require_vllm()
    torchrun = [BIN / "python", "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", "-m", "sampling.colocated_ranks", tiny_model]
    env = os.environ | {
        "PYTHONPATH": str(ROOT / "tests"),
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_COMPILE_DISABLE": "1",
    }
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
