"""A stand-in for the Hub that has the tutorials' real model."""

import contextlib

import pytest

from support.hub_standin import Repo, running_hub
from support.runs import ROOT

_MODEL = ROOT / ".venv-model"


@contextlib.contextmanager
def hub_with_the_model(*address):
    if not (_MODEL / "model.safetensors").exists():
        pytest.skip("needs the tutorials' model: make install-model")
    with running_hub(*address) as hub:
        files = {file.name: file.read_bytes() for file in _MODEL.iterdir() if file.is_file()}
        hub.repos["HuggingFaceTB/SmolLM2-135M-Instruct"] = Repo(private=False, files=files)
        yield hub
