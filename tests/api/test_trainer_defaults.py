"""The descriptions of trainerArgs state the defaults that the trainer really uses."""

import json
from pathlib import Path

import pytest

from grpo_api.validation import parse_run
from support.runs import manifest, sft_manifest


@pytest.mark.parametrize("make", [manifest, sft_manifest])
def test_each_default_that_the_trainer_changes_is_described(make):
    from grpo_trainer.trl_adapter.config import trl_arguments

    spec = parse_run(make(), "run.yaml").spec
    used = trl_arguments(spec, "demo", Path("run"), has_flash_attention=False)
    described = {
        name: field.description
        for name, field in type(spec.trainer_args).model_fields.items()
        if field.description.startswith("Defaults to ")
    }
    assert set(described) == set(used) & set(type(spec.trainer_args).model_fields)
    assert all(f"`{key}`" in described["model_init_kwargs"] for key in used["model_init_kwargs"])
    for name in set(described) - {"model_init_kwargs", "run_name"}:
        shown = json.dumps(used[name]).strip('"')
        assert described[name].startswith(f"Defaults to `{shown}`. ")
