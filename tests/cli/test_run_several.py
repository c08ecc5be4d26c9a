"""`grpo run` on a sweep, and on a run that takes another's export."""

import json

import pytest

from grpo_api.sweep import GRPOSweep
from grpo_api.validation import parse
from grpo_api.variants import members_of
from grpo_cli.on_cpu import on_cpu
from support.local import distance, grpo, metrics_of, status_of, train, weights_of, write_manifest
from support.runs import SUMS, manifest, sft_manifest, sweep_manifest, tiny_manifest

FROM_WARM = {"name": None, "fromRun": {"name": "warm"}}


@pytest.mark.acceptance
def test_sweep_starts_from_a_supervised_run_and_ends_with_a_leaderboard(tmp_path, tiny_model):
    run = tiny_manifest(tiny_model, model=FROM_WARM, rewards=[{"name": "format", "pattern": "[0-9].*"}])
    sweep = sweep_manifest(run, grid={"training.learningRate": [0, 1e-2]})
    runs = train(tmp_path, sweep, sft_manifest(tiny_model))
    warm, still = (weights_of(runs / name / "exports/step-000000004") for name in ("warm", "tune/tune-1"))
    assert (distance(still, warm), distance(warm, weights_of(tiny_model)) > 1e-3) == (0, True)
    board = status_of(runs / "tune")["leaderboard"]
    rewards = [metrics_of(runs / "tune" / entry["run"])[-1]["reward"] for entry in board]
    means = [entry["meanReward"] for entry in board]
    assert ([entry["reward"] for entry in board], means) == (rewards, sorted(means, reverse=True))

    assert "training.learningRate=0.01" in grpo("status", runs / "tune").stdout
    assert grpo("report", runs / "tune", runs / "warm", "-o", tmp_path / "report.html").returncode == 0
    page = (tmp_path / "report.html").read_text()
    for part in ("leaderboard", "curves", "time", "attempts", "completions"):
        assert f'id="{part}"' in page
    findings = json.loads(grpo("doctor", runs / "tune/tune-1", "--json").stdout)["findings"]
    assert findings == status_of(runs / "tune/tune-1")["findings"] != []
    train(tmp_path, sweep, sft_manifest(tiny_model))
    assert not list(runs.glob("**/attempt-2"))


@pytest.mark.acceptance
def test_halving_stops_the_run_that_is_behind(tmp_path, tiny_model):
    reward = {"name": "format", "pattern": "[a-zA-Z].*"}
    benchmark = {"name": "custom", "path": str(SUMS), "reward": reward}
    run = tiny_manifest(
        tiny_model, benchmarks=[benchmark], training={"maxSteps": 20}, checkpoints={"every": 20}
    )
    variants = [
        {"name": "good"},
        {"name": "still", "set": {"training.learningRate": 0, "training.maxSteps": 10**6}},
    ]
    folder = train(tmp_path, sweep_manifest(run, variants=variants, halving={"firstStep": 20}))
    board = status_of(folder)["leaderboard"]
    assert [(e["run"], e["phase"]) for e in board] == [("tune-good", "Succeeded"), ("tune-still", "Halted")]


def test_source_that_has_not_run_is_explained(tmp_path, tiny_model):
    done = grpo("run", write_manifest(tmp_path, tiny_manifest(tiny_model, model=FROM_WARM)), cwd=tmp_path)
    assert (done.returncode, "runs/warm holds no SFTRun" in done.stderr) == (2, True), done.stderr


def test_cpu_keeps_the_batch_of_each_run_of_a_sweep():
    document = sweep_manifest(manifest(model={"dtype": "bfloat16"}), grid={"workers.gpus": [2, 4]})
    members = members_of(on_cpu(parse(GRPOSweep, document, ""), ""), "")
    found = [
        (m.run.metadata.name, m.run.spec.total_gpus, m.run.spec.batch_size, m.run.spec.dtype) for m in members
    ]
    assert found == [("tune-1", 0, 16, "float32"), ("tune-2", 0, 32, "float32")]
    assert members[0].changes == "training.gradientAccumulationSteps=2, workers.gpus=0"


@pytest.mark.acceptance
def test_run_that_follows_one_with_no_gain_starts_from_its_starting_model(tmp_path, tiny_model):
    benchmark = {"name": "custom", "path": str(SUMS), "limit": 2, "reward": {"name": "reasoning_steps"}}
    first = tiny_manifest(tiny_model, training={"maxSteps": 1}, benchmarks=[benchmark])
    first["metadata"]["name"] = "first"
    model = {"name": None, "fromRun": {"name": "first", "kind": "GRPORun", "export": "Best"}}
    second = tiny_manifest(tiny_model, model=model, training={"maxSteps": 1})
    status = status_of(train(tmp_path, first, second) / second["metadata"]["name"])
    assert (status["phase"], status["origin"]["model"]) == ("Succeeded", str(tiny_model))


def test_cpu_drops_the_pool_of_each_run_of_a_sweep():
    rollout = {"engine": "Pool", "pool": {"replicas": 2, "gpus": 1}, "overlap": True, "maxStaleness": 2}
    run = manifest(workers={"gpus": 1}, rollout=rollout | {"gpuMemoryUtilization": 0.8})
    document = sweep_manifest(run, grid={"rollout.pool.replicas": [2, 4], "rollout.maxStaleness": [1, 4]})
    specs = [m.run.spec for m in members_of(on_cpu(parse(GRPOSweep, document, ""), ""), "")]
    assert [(s.engine, s.rollout.pool, s.max_staleness) for s in specs] == [("Transformers", None, 0)] * 4
