"""The descriptions of trainerArgs state the defaults that the trainer really uses."""

import json
from dataclasses import fields
from pathlib import Path

import pytest

from grpo_api.validation import parse_run
from support.runs import manifest, sft_manifest

APPLIED_ELSEWHERE = {"model_init_kwargs", "num_completions_to_print", "run_name"}


@pytest.mark.parametrize("make", [manifest, sft_manifest])
def test_each_default_that_the_trainer_changes_is_described(make):
    import trl

    from grpo_trainer.learner.config import learner_config
    from grpo_trainer.learner.loss_config import loss_config

    spec = parse_run(make(), "run.yaml").spec
    config = learner_config(spec, Path("run"), has_flash_attention=False)
    used = config.arguments | (vars(loss_config(spec)) if spec.kind == "GRPORun" else {})
    stock = {
        each.name: each.default for each in fields(trl.GRPOConfig if make is manifest else trl.SFTConfig)
    }
    stock["pad_to_multiple_of"] = None  # what TRL's "auto" comes to on a CPU or a GPU
    changed = {
        name for name in used.keys() & type(spec.trainer_args).model_fields if used[name] != stock[name]
    }
    described = {
        name: field.description
        for name, field in type(spec.trainer_args).model_fields.items()
        if field.description.startswith("Defaults to ")
    }
    assert set(described) - APPLIED_ELSEWHERE == changed
    for key in config.model_arguments.keys() - {"trust_remote_code"}:
        assert f"`{key}`" in described["model_init_kwargs"]
    for name in changed:
        shown = json.dumps(used[name]).strip('"')
        assert described[name].startswith(f"Defaults to `{shown}`. ")
