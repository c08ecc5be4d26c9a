"""A reward from a ConfigMap that lets a test hold training at a step."""

_SOURCE = """
import os, pathlib, time

def gate(completions, trainer_state, **_):
    volume = pathlib.Path(os.environ["GRPO_RUN_DIR"]).parent
    while (volume / f"hold-{trainer_state.global_step}").exists():
        time.sleep(0.1)
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""
CONFIG_MAP = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    "metadata": {"name": "gate"},
    "data": {"gate.py": _SOURCE},
}
REWARD = {"name": "custom", "function": "gate:gate", "configMap": "gate"}


def hold(volume, after_step):
    """Training waits after that step until the returned file is removed."""
    (file := volume / f"hold-{after_step}").touch()
    return file


def at_step(step):
    return lambda status: status.get("phase") == "Running" and status.get("progress", {}).get("step") == step
