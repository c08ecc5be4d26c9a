"""A reward from a ConfigMap that lets a test hold training at a step."""

from support.local import eventually

_SOURCE = """
import os, pathlib, time, torch

volume = pathlib.Path(os.environ["GRPO_RUN_DIR"]).parent

def wait_at(name):
    while (volume / f"hold-{name}").exists():
        (volume / f"reached-{name}").touch()
        time.sleep(0.1)

def save_and_wait(*arguments, save=torch.save, **options):
    save(*arguments, **options)
    wait_at("save")

torch.save = save_and_wait

def gate(completions, trainer_state, **_):
    wait_at(trainer_state.global_step)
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
    """Training waits after that step, or with "save" inside a save, until the returned file is removed."""
    (file := volume / f"hold-{after_step}").touch()
    return file


def until_reached(held):
    eventually(held.with_name(held.name.replace("hold", "reached")).exists, 900)


def at_step(step):
    return lambda status: status.get("phase") == "Running" and status.get("progress", {}).get("step") == step
