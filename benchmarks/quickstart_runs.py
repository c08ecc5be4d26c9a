"""Runs the quickstart with changes, as `grpo run` does for a user."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

EXAMPLES = Path(__file__).parents[1] / "examples"
# vLLM's CPU build, which `make test-vllm` installs.
_VLLM = Path(__file__).parents[1] / ".venv-vllm/bin"

Json = dict[str, Any]


@dataclass(frozen=True)
class Finished:
    status: Json
    rows: list[Json]
    """The metrics of each step."""


def quickstart_with_pool() -> Json:
    manifest: Json = yaml.safe_load((EXAMPLES / "quickstart.yaml").read_text())
    spec = manifest["spec"]
    for data in (spec["dataset"], *spec["benchmarks"]):
        data["path"] = str(EXAMPLES / data["path"])
    spec["dataset"]["maxPromptTokens"] = 64
    spec["rollout"] |= {"engine": "Pool", "pool": {"replicas": 1}}
    spec |= {"preflight": {"enabled": False}, "restarts": {"limit": 0}, "logging": {"tensorboard": False}}
    return manifest


def run(documents: Sequence[Json], kept_in: Path | None = None) -> Finished:
    env = os.environ | {"OMP_NUM_THREADS": "1", "PATH": os.pathsep.join([os.environ["PATH"], str(_VLLM)])}
    with tempfile.TemporaryDirectory(prefix="grpo-benchmark-") as name:
        file, folder = Path(name, "run.yaml"), Path(kept_in or name, "run")
        file.write_text(yaml.safe_dump_all(documents))
        command = [sys.executable, "-m", "grpo_cli", "run", file, "--dir", folder]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        return Finished(json.loads((folder / "run.json").read_text())["status"], rows)
