"""Runs that differ in where their work is done."""

import json

import pytest

from support.local import distance, metrics_of, status_of, train, weights_of
from support.runs import tiny_manifest

LAST = "exports/step-000000004"


def two_pods(folder, model, **training):
    document = tiny_manifest(model, workers={"nodes": 2}, algorithm={"beta": 0.01}, training=training)
    return train(folder, document)


@pytest.fixture(scope="module")
def ddp(tmp_path_factory, tiny_model):
    return two_pods(tmp_path_factory.mktemp("ddp"), tiny_model)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("sharding", "offload"),
    [
        ("ZeRO3", "OptimizerAndParameters"),
        ("ZeRO3", "None"),
        ("ZeRO2", "Optimizer"),
        ("ZeRO2", "None"),
    ],
)
def test_sharding_trains_the_same_model_as_ddp(tmp_path, tiny_model, ddp, sharding, offload):
    run_dir = two_pods(tmp_path, tiny_model, sharding=sharding, offload=offload)
    assert len(list(run_dir.glob("checkpoints/step-000000004/*/*optim_states.pt"))) == 2
    assert distance(weights_of(ddp / LAST), weights_of(tiny_model)) > 1e-2
    assert distance(weights_of(run_dir / LAST), weights_of(ddp / LAST)) < 1e-3


@pytest.mark.acceptance
def test_lora_under_zero3_exports_the_merged_model_and_its_adapter(tmp_path, tiny_model):
    from peft import AutoPeftModelForCausalLM

    export = two_pods(tmp_path, tiny_model, sharding="ZeRO3", lora={"rank": 4}) / LAST
    merged = AutoPeftModelForCausalLM.from_pretrained(export / "adapter").merge_and_unload().state_dict()
    assert distance(weights_of(export), weights_of(tiny_model)) > 1e-3
    assert distance(weights_of(export), merged) < 1e-6


@pytest.mark.acceptance
def test_gpu_manifest_with_a_code_reward_runs_on_the_cpu(tmp_path, tiny_model):
    tests = {"language": "python", "test_cases": [{"input": "", "output": "1"}]}
    rows = [{"prompt": f"Print {n}", "verification_info": tests} for n in range(8)]
    (tmp_path / "code.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    document = tiny_manifest(
        tiny_model,
        dataset={"path": "code.jsonl"},
        rewards=[{"name": "binary_code"}],
        workers={"nodes": 2, "gpus": 2},
        training={"sharding": "ZeRO3", "maxSteps": 1},
    )
    run_dir = train(tmp_path, document, options=["--cpu"])
    assert metrics_of(run_dir)[0]["grading/no_code"] == 32
    assert status_of(run_dir)["phase"] == "Succeeded"
