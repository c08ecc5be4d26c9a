"""The CPU build of vLLM that `make test-vllm` installs."""

import os
import subprocess

import pytest

from support.local import write_manifest
from support.runs import ROOT

BIN = ROOT / ".venv-vllm/bin"
GAP = "sampling/sampling_logp_difference/mean"
WEIGHT = "sampling/importance_sampling_ratio/mean"
# In float32 the gap is rounding, about 1e-6. One step of training opens it to 1e-2 or more.
SYNCED = 1e-4


def require_vllm():
    if not (BIN / "vllm").exists():
        pytest.skip("no CPU build of vLLM is installed for this processor")


def server_env(**variables):
    require_vllm()
    return {
        "PATH": os.pathsep.join([str(BIN), "/usr/bin"]),
        "PYTHONPATH": str(ROOT / "tests"),
        "LD_LIBRARY_PATH": str(BIN.parent / "lib"),
        **variables,
    }


def _spied(variables):
    return {
        "args": ["--middleware=support.vllm_spy.spy"],
        "env": [{"name": name, "value": value} for name, value in server_env(**variables).items()],
    }


def spied_sidecar(**variables):
    """The `rollout` of a run whose sidecars are that build."""
    return {"engine": "Sidecar", "sidecar": _spied(variables)}


def spied_pool(replicas, **variables):
    return {"engine": "Pool", "pool": _spied(variables) | {"replicas": replicas}}


def train_colocated(folder, document, env=None):
    """Runs a manifest to its end with that build in the trainer's process, and returns the run's folder."""
    require_vllm()
    file = write_manifest(folder, document)
    command = [BIN / "python", "-m", "grpo_cli", "run", file, "--dir", folder / "run"]
    done = subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder / "run"


def steps_out_of_sync(metrics, limit=SYNCED):
    return [row["step"] for row in metrics if not row[GAP] < limit]


def assert_only_stale_batches_are_out_of_sync(metrics, most_steps):
    """With overlap, timing decides which are stale. The first never is, and its companions then are."""
    staleness = {row["step"]: row["sampling/staleness"] for row in metrics}
    assert (metrics[0]["sampling/staleness"], 0 < max(staleness.values()) <= most_steps) == (0, True)
    assert {bool(staleness[step]) for step in steps_out_of_sync(metrics)} == {True}
