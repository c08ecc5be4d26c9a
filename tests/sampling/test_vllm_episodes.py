"""Environments and workflows through a real vLLM."""

import json
import os
import subprocess

import pytest

from episodes.players import LAKE, batches_of, lake_manifest, solver_judge_manifest
from grpo_trainer.episodes.traces import read_episodes
from support.local import metrics_of, train, write_manifest
from support.vllm import (
    BIN,
    assert_only_stale_batches_are_out_of_sync,
    require_vllm,
    spied_sidecar,
    steps_out_of_sync,
)

pytestmark = pytest.mark.vllm

PATH = {"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])}


def test_environment_is_played_through_a_sidecar(tmp_path, player):
    episodes = {"groups": 4, "filter": {"share": 0.75, "by": "EntropyStd"}}
    folder = train(tmp_path, lake_manifest(player, rollout=spied_sidecar(), episodes=episodes), env=PATH)
    assert (len(metrics_of(folder)), steps_out_of_sync(metrics_of(folder))) == (4, [])
    steps = [step for episode in batches_of(folder)[1] for step in episode.steps]
    assert {step.reply.count("</answer>") for step in steps} == {0, 1}  # the first ends it
    assert all(0 < step.entropy < 3 for step in steps)
    assert any(step.continues for step in steps)


@pytest.mark.acceptance
def test_workflow_is_played_through_a_sidecar_during_the_update(tmp_path, player):
    spec = {"rollout": spied_sidecar() | {"overlap": True}, "episodes": {"groups": 4}}
    rows = metrics_of(train(tmp_path, solver_judge_manifest(player, tmp_path, **spec), env=PATH))
    assert [row["episodes/sequences"] for row in rows] == [48] * 4
    assert_only_stale_batches_are_out_of_sync(rows, 1)


def with_vllm(*arguments):
    require_vllm()
    command = [BIN / "python", "-m", "grpo_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.acceptance
def test_colocated_vllm_plays(tmp_path, player):
    document = lake_manifest(player, rollout={"engine": "Colocated"})
    with_vllm("run", write_manifest(tmp_path, document), "--dir", tmp_path / "run")
    assert steps_out_of_sync(metrics_of(tmp_path / "run"), limit=5e-5) == []


@pytest.mark.acceptance
def test_benchmark_plays_the_same_greedy_episodes_with_either_engine(tmp_path, player):
    options = ["-b", "environment", "--limit", 4, "--temperature", 0, "--max-completion-tokens", 3]
    options += ["--environment", json.dumps(LAKE | {"maxPromptTokens": 1024})]
    played = []
    for engine in ("vllm", "transformers"):
        with_vllm("eval", player, *options, "--engine", engine, "--output", tmp_path / engine)
        episodes = read_episodes(tmp_path / engine / "environment/episodes.jsonl")
        played.append([step for episode in episodes for step in episode.steps])
    assert [step.completion_ids for step in played[0]] == [step.completion_ids for step in played[1]]
    assert [step.entropy for step in played[0]] == pytest.approx(
        [step.entropy for step in played[1]], abs=1e-3
    )
