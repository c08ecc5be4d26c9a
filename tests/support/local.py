"""The `grpo` command as a process, and what a run leaves in its folder."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

GRPO = Path(sys.executable).with_name("grpo")


def grpo(*arguments, cwd=None, env=None, timeout=900):
    command = [GRPO, *map(str, arguments)]
    environment = os.environ | {"COLUMNS": "500"} | (env or {})
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout)


def write_manifest(folder, *documents):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "run.yaml").write_text(yaml.safe_dump_all(documents))
    return folder / "run.yaml"


def train(folder, *documents, options=(), env=None, exits=0, timeout=900):
    """Runs a manifest to its end, and returns the run's folder."""
    done = grpo(
        "run", write_manifest(folder, *documents), "--dir", folder / "run", *options, env=env, timeout=timeout
    )
    logs = "".join(
        f"\n{log}:\n{log.read_text()[-3000:]}" for log in sorted(folder.glob("run/logs/*/*/*.log"))
    )
    assert done.returncode == exits, done.stdout + done.stderr + logs
    return folder / "run"


def status_of(run_dir):
    return json.loads((run_dir / "run.json").read_text())["status"]


def condition(status, type_):
    return next((found for found in status.get("conditions", ()) if found["type"] == type_), {})


def metrics_of(run_dir):
    return [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]


def weights_of(model_dir):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(model_dir).state_dict()


def distance(first, second):
    """The largest difference between two models' weights."""
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def eventually(look, seconds=120, pause=0.2):
    """Returns the first true value that `look` gives."""
    deadline = time.monotonic() + seconds
    while not (value := look()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(pause)
    return value
