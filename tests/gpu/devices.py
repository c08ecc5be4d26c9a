"""This machine's GPUs. With GRPO_TEST_DEVICE=cpu, processes on its CPU stand in for them."""

import importlib.util
import os
import subprocess
import sys

import pytest

from grpo_operator.local.machine import gpus
from support.local import write_manifest
from support.runs import ROOT, merged
from support.vllm import BIN, require_vllm

IS_CPU = os.environ.get("GRPO_TEST_DEVICE") == "cpu"
DEVICE = "cpu" if IS_CPU else "cuda"


def need_gpus(count, *, or_cpu=True):
    if IS_CPU and not or_cpu:
        pytest.skip("a CPU cannot stand in for this")
    if not IS_CPU and (found := len(gpus(os.environ))) < count:
        pytest.skip(f"needs {count} GPUs, and this machine has {found}")


def need_flash_attention():
    need_gpus(1, or_cpu=False)
    if not importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed; `make test-gpu FLASH_ATTN=1` builds it")


def on_devices(document, ranks=1, server_gpus=0):
    """A pod on a CPU has one rank, so there each rank gets a pod."""
    need_gpus(ranks + server_gpus, or_cpu=server_gpus < 2)
    spec = {"model": {"dtype": "bfloat16"}, "workers": {"nodes" if IS_CPU else "gpus": ranks}}
    if server_gpus and not IS_CPU:
        # The tests' own process may hold some of the same GPU.
        own = {"gpus": server_gpus}
        has_pool = "pool" in document["spec"].get("rollout", {})
        spec["rollout"] = ({"pool": own} if has_pool else own) | {"gpuMemoryUtilization": 0.5}
    return merged(document, {"spec": spec})


def grpo(*arguments):
    """The command, from an environment that has vLLM. A CPU's test that needs it skips if there is none."""
    python, env = sys.executable, dict(os.environ)
    if IS_CPU and (BIN / "vllm").exists():
        packages = [str(ROOT / name) for name in ("cli", "crds", "operator", "sandbox", "trainer")]
        python, env = BIN / "python", env | {"PYTHONPATH": os.pathsep.join(packages)}
    command = [python, "-m", "grpo_cli", *map(str, arguments)]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=1800)
    if IS_CPU and done.returncode == 2 and "vLLM" in done.stderr:  # refused, as it is not installed
        require_vllm()
    return done


def train(folder, *documents):
    """Runs a manifest to its end, and returns the run's folder."""
    done = grpo("run", write_manifest(folder, *documents), "--dir", folder / "run")
    logs = (f"\n{log}:\n{log.read_text()[-3000:]}" for log in sorted(folder.glob("run/logs/*/**/*.log")))
    assert done.returncode == 0, done.stdout + done.stderr + "".join(logs)
    return folder / "run"
