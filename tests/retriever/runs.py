"""RetrieverRuns in the test's own process."""

import json

from safetensors.torch import load_file

from grpo_api.validation import parse_run
from grpo_trainer.retriever.train import train
from support.in_process import run_here
from support.runs import EMPLOYERS, retriever_manifest

ROWS = [json.loads(line) for line in EMPLOYERS.read_text().splitlines()]
AS_PUBLISHED = {"model": {"scoring": "DotProduct"}}


def spec_of(model_dir="org/encoder", **spec):
    return parse_run(retriever_manifest(model_dir, **spec), "test").spec


def exported(run_dir):
    """The weights of both encoders in the newest export."""
    export = max(run_dir.glob("exports/step-*"))
    files = {"state": "model.safetensors", "action": "model.action.safetensors"}
    return {f"{role}.{k}": v for role, file in files.items() for k, v in load_file(export / file).items()}


def train_here(folder, model_dir, attempt=1, **spec):
    run_here(train, folder, retriever_manifest(model_dir, **spec), attempt)
    return exported(folder)
