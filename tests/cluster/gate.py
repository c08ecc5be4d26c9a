"""A reward from a ConfigMap that lets a test hold training at a step."""

from support.local import eventually

_SOURCE = """
import os, pathlib, time

def wait_at(name):
    volume = pathlib.Path(os.environ["GRPO_RUN_DIR"]).parent
    while (volume / f"hold-{name}").exists():
        (volume / f"reached-{name}").touch()
        time.sleep(0.1)

def gate(completions, trainer_state, **_):
    volume = pathlib.Path(os.environ["GRPO_RUN_DIR"]).parent
    if (volume / "reached-save").exists():  # a save that is held does not hold training
        wait_at("save")
    wait_at(trainer_state.global_step)
    return [float(turns[0]["content"][:1].isalpha()) for turns in completions]
"""
_HOLD_SAVES = """
import gate, torch

def save_and_wait(*arguments, save=torch.save, **options):
    save(*arguments, **options)
    gate.wait_at("save")

torch.save = save_and_wait
"""
MOUNTS = "/grpo/rewards"


def config_map(in_trainer, name):
    """If its folder under MOUNTS is on the workers' PYTHONPATH, each rank starts by running `in_trainer`."""
    start_up = f"import sys\nif sys.orig_argv[-2:] == ['-m', 'grpo_trainer']:\n    exec({in_trainer!r})"
    data = {"gate.py": _SOURCE, "sitecustomize.py": start_up}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


CONFIG_MAP = config_map(_HOLD_SAVES, "gate")
REWARD = {"name": "custom", "function": "gate:gate", "configMap": "gate", "timeoutSeconds": 3600}


def hold(volume, after_step):
    """Training waits after that step, or with "save" inside a save, until the returned file is removed."""
    (file := volume / f"hold-{after_step}").touch()
    return file


def until_reached(held):
    eventually(held.with_name(held.name.replace("hold", "reached")).exists, 900)


def at_step(step):
    return lambda status: status.get("phase") == "Running" and status.get("progress", {}).get("step") == step
