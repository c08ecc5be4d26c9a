"""Resizing through `grpo run`, and of a run that samples ahead of its training."""

import json
import os
import signal
import subprocess
from collections import Counter

import pytest

from checkpoints.launching import LAUNCHER
from orchestrator.mixtures import LAKE, mixture_manifest, numbered
from orchestrator.streams import Engine, drive, overlap
from support.local import GRPO, eventually, grpo, metrics_of, train, write_manifest
from support.runs import ROOT, merged, tiny_manifest

pytestmark = pytest.mark.acceptance

HOLDING = """
import os, time

def letters(completions, trainer_state, **_):
    while trainer_state.global_step == 3 and os.path.exists(os.environ["HOLD"]):
        open(os.environ["HOLD"] + ".reached", "w").close()
        time.sleep(0.05)
    return [sum(map(str.isalpha, turns[0]["content"])) for turns in completions]
"""


def test_run_that_was_stopped_on_two_pods_is_told_the_batch_for_one_and_goes_on(
    tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setenv("HOLD", str(hold := tmp_path / "hold"))
    hold.touch()
    code = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "my"}, "data": {"my.py": HOLDING}}
    document = tiny_manifest(
        tiny_model,
        rewards=[{"name": "custom", "function": "my:letters", "configMap": "my", "timeoutSeconds": 900}],
        workers={"nodes": 2},
        training={"sharding": "FSDP2", "maxSteps": 5},
        preflight={"enabled": True},
    )
    run_dir = tmp_path / "run"
    command = ["run", write_manifest(tmp_path, code, document), "--dir", run_dir]
    with subprocess.Popen([GRPO, *command], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(tmp_path.joinpath("hold.reached").exists, 600)
            process.send_signal(signal.SIGTERM)
            eventually(
                lambda: "SIGTERM: stopping" in (run_dir / "logs/attempt-1/pod-0/pytorch.log").read_text()
            )
        finally:
            hold.unlink()
    refused = grpo(*command, "--set", "workers.nodes=1")
    assert "set perDeviceBatchSize to 8 and gradientAccumulationSteps to 2" in refused.stderr
    undivided = ["workers.nodes=8", "training.perDeviceBatchSize=2", "training.contextParallel=8"]
    refused = grpo(*command, *(word for change in undivided for word in ("--set", change)))
    assert "spec.training.contextParallel" in refused.stderr
    assert not (run_dir / "logs/attempt-2").exists()
    resized = {"workers": {"nodes": 1}, "training": {"gradientAccumulationSteps": 2}}
    train(tmp_path, code, merged(document, {"spec": resized}))
    steps = [(row["step"], row["attempt"]) for row in metrics_of(run_dir)]
    assert steps == [(1, 1), (2, 1), (3, 1), (4, 2), (5, 2)]


def test_prompts_that_two_ranks_had_started_are_each_trained_once_by_one(tmp_path, player):
    sources = numbered(tmp_path, "sums", 0, 18, weight=3), LAKE
    spec = {"rollout": overlap(2), "episodes": {"groups": 4}, "training": {"maxSteps": 6}}
    on_two = mixture_manifest(player, *sources, **spec, workers={"nodes": 2})
    command = [*LAUNCHER, "--nproc-per-node=2", "-m", "orchestrator.streams", tmp_path, json.dumps(on_two)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, cwd=ROOT / "tests", env=env, check=True, timeout=600)
    assert json.loads((tmp_path / "first/backlog.json").read_text())
    before = [json.loads((tmp_path / f"{rank}.json").read_text())[0]["prompts"] for rank in (0, 1)]
    on_one = mixture_manifest(player, *sources, **spec)
    after = drive(tmp_path / "alone", on_one, Engine(), resumes=(tmp_path / "first", 2)).prompts
    prompts = Counter(prompt for run in (*before, after) for batch in run for prompt in batch)
    assert {key: count for key, count in prompts.items() if key.isdigit()} == {str(n): 2 for n in range(18)}
