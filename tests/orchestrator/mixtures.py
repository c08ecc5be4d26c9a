"""Tiny mixtures. As a script, it is a rank of torchrun that trains a manifest in a folder."""

import json
import sys
from pathlib import Path

from api.mixture_cases import mixing
from support.in_process import train_manifest
from support.runs import rows_file, tiny_manifest

LAKE = {
    "name": "lake",
    "maxCompletionTokens": 2,
    "environment": {
        "mix": [{"name": "frozen_lake", "size": 2, "instruction": "Go."}],
        "maxTurns": 2,
        "think": False,
        "maxPromptTokens": 1024,
    },
}


def numbered(folder, name, first, count, **source):
    """A source whose prompts are the numbers from `first`."""
    path = rows_file(folder, [{"prompt": str(first + at)} for at in range(count)], f"{name}.jsonl")
    rewards = [{"name": "format", "alias": name, "pattern": "[a-zA-Z].*"}]
    return {"name": name, "dataset": {"path": path, "maxPromptTokens": 128}, "rewards": rewards} | source


def mixture_manifest(model_dir, *sources, **spec):
    """Without episodes, a batch has 4 prompts."""
    least = {"algorithm": {"generations": 2}, "logging": {"completions": True}}
    return tiny_manifest(model_dir, **least | mixing(*sources, **spec))


if __name__ == "__main__":
    train_manifest(Path(sys.argv[1]), json.loads(sys.argv[2]))
