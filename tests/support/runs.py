"""Manifests and runs for tests."""

import copy
import json
from pathlib import Path

from grpo_api.validation import parse_run

ROOT = Path(__file__).parents[2]
SUMS = ROOT / "examples/data/sums.jsonl"
EMPLOYERS = ROOT / "examples/data/employers.jsonl"
UID = "11111111-2222-3333-4444-555555555555"

# A random model never answers a sum, so its tests reward something that it does half the time.
TINY = {
    "dataset": {"path": str(SUMS), "maxPromptTokens": 64},
    "rewards": [{"name": "format", "pattern": "[a-zA-Z].*"}],
    "algorithm": {"generations": 4},
    "training": {"learningRate": 1e-2, "perDeviceBatchSize": 8, "maxSteps": 4},
    "rollout": {"maxCompletionTokens": 8},
    "checkpoints": {"every": 2},
    "restarts": {"limit": 0},
    "preflight": {"enabled": False},
    "logging": {"tensorboard": False},
}


def merged(base, changes):
    """Maps merge, anything else replaces, and None removes."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return copy.deepcopy(changes)
    result = copy.deepcopy(base) | {key: merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in result.items() if value is not None}


def manifest(name="demo", **spec):
    least = {
        "model": {"name": "org/model"},
        "dataset": {"path": "data.jsonl"},
        "rewards": [{"name": "accuracy"}],
    }
    return {
        "apiVersion": "grpo-operator.dev/v1alpha1",
        "kind": "GRPORun",
        "metadata": {"name": name},
        "spec": merged(least, spec),
    }


def tiny_manifest(model_dir, name="tiny", **spec):
    return merged(manifest(name, **TINY, model={"name": str(model_dir)}), {"spec": spec})


def sft_manifest(model_dir="org/model", name="warm", **spec):
    least = {
        "model": {"name": str(model_dir)},
        "dataset": {"path": str(SUMS), "promptColumn": "prompt", "completionColumn": "solution"},
        "training": {"learningRate": 1e-2, "maxSteps": 4},
        **{key: TINY[key] for key in ("checkpoints", "restarts", "preflight", "logging")},
    }
    return manifest(name) | {"kind": "SFTRun", "spec": merged(least, spec)}


def retriever_manifest(model_dir="org/encoder", name="tiny", **spec):
    least = {
        "model": {"name": str(model_dir)},
        "dataset": {"path": str(EMPLOYERS)},
        "algorithm": {"randomTransitions": 0},
        "training": {
            "learningRate": 3e-3,
            "maxSteps": 4,
            "perDeviceBatchSize": 6,
            "gradientAccumulationSteps": 2,
        },
        **{key: TINY[key] for key in ("checkpoints", "restarts", "preflight", "logging")},
    }
    return manifest(name) | {"kind": "RetrieverRun", "spec": merged(least, spec)}


def sweep_manifest(run, name="tune", grid=None, **spec):
    if grid:
        spec["grid"] = [{"field": field, "values": values} for field, values in grid.items()]
    return manifest(name) | {"kind": "GRPOSweep", "spec": {"template": {"spec": run["spec"]}, **spec}}


def make_run(name="demo", uid=UID, **spec):
    document = manifest(name, **spec)
    document["metadata"] |= {"namespace": "team", "uid": uid}
    return parse_run(document, "test")


def make_spec(**spec):
    return make_run(**spec).spec


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def rows_file(folder, rows, name="rows.jsonl"):
    """The path as text, for a manifest."""
    return str(write_rows(folder / name, rows))
