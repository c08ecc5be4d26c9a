"""`grpo run`, with real processes."""

import json
import os
import subprocess

import psutil
import pytest

from retriever.runs import AS_PUBLISHED, ROWS, exported, spec_of
from support.hub_standin import WRITE_TOKEN, Repo, running_hub
from support.local import GRPO, distance, eventually, grpo, metrics_of, status_of, train, write_manifest
from support.plain_pqn import PlainPQN
from support.reader_standin import KEY, running_reader
from support.runs import EMPLOYERS, retriever_manifest
from support.vllm import BIN, spied_sidecar

BY_READER = {"feedback": {"source": "Reader"}, "retrieval": {"picks": 4}}


@pytest.mark.acceptance
def test_a_run_is_checked_trained_scored_and_published(tmp_path, tiny_encoder):
    with running_hub() as hub, running_reader(key=KEY) as endpoint:
        rows = EMPLOYERS.read_bytes()
        hub.repos["team/rows"] = Repo(private=True, files={"train.jsonl": rows, "test.jsonl": rows})
        document = retriever_manifest(
            tiny_encoder,
            **BY_READER,
            reader={"model": "m", "url": endpoint.url, "secretName": "reader"},
            dataset={"name": "team/rows", "path": None},
            benchmarks=[{"name": "answer_em", "split": "test"}],
            checkpoints={"every": 4},
            preflight={"enabled": True},
            hub={"repo": "tester/tiny"},
        )
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "READER_API_KEY": KEY}
        run_dir = train(tmp_path, document, env=env)
        status = status_of(run_dir)
        again = grpo("eval", "tester/tiny", "-b", "fact_em", "--path", EMPLOYERS, "--json", env=env)
    # The status keeps six digits.
    assert 0 < float(f"{json.loads(again.stdout)['score']:.6g}") == status["best"]["score"]
    assert not [file for file in run_dir.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert "main-step-000000004" in grpo("status", run_dir).stdout
    assert "TooEarly" in grpo("doctor", run_dir).stdout
    assert grpo("report", run_dir, "--output", tmp_path / "report.html").returncode == 0
    assert "Transitions a second" in (tmp_path / "report.html").read_text()


@pytest.mark.acceptance
def test_two_pods_with_a_killed_rank_reach_the_same_weights(tmp_path, tiny_encoder):
    document = retriever_manifest(
        tiny_encoder,
        retrieval={"picks": 3},
        workers={"nodes": 2},
        training={"maxSteps": 40},
        checkpoints={"every": 7},
        restarts={"limit": 1, "backoffSeconds": 0},
    )
    run_dir = tmp_path / "killed/run"
    with subprocess.Popen(
        [GRPO, "run", write_manifest(run_dir.parent, document), "--dir", run_dir]
    ) as runner:
        eventually(lambda: list(run_dir.glob("checkpoints/step-*")), pause=0.02)
        ranks = [
            each for each in psutil.Process(runner.pid).children(recursive=True) if "RANK" in each.environ()
        ]
        ranks[-1].kill()
    assert (runner.returncode, {row["attempt"] for row in metrics_of(run_dir)}) == (0, {1, 2})
    assert distance(exported(run_dir), exported(train(tmp_path / "calm", document))) == 0


@pytest.mark.acceptance
def test_two_pods_train_as_one_plain_loop_over_the_episodes_of_both(tmp_path, tiny_encoder):
    spec = AS_PUBLISHED | {"workers": {"nodes": 2}, "training": {"dropout": False, "adamEpsilon": 1e-3}}
    run_dir = train(tmp_path, retriever_manifest(tiny_encoder, **spec))
    plain = PlainPQN(
        spec_of(tiny_encoder, **spec), [(r["question"], r["passages"], set(r["gold"])) for r in ROWS]
    )
    assert [row["loss"] for row in metrics_of(run_dir)] == pytest.approx(
        [plain.step() for _ in range(4)], rel=1e-4
    )
    assert distance(exported(run_dir), plain.online.state_dict()) < 1e-6


@pytest.mark.vllm
def test_a_vllm_sidecar_is_the_reader(tmp_path, tiny_encoder, tiny_model):
    # The tiny model has a token for each character, so only a prompt with one passage fits.
    sidecar = {"env": spied_sidecar()["sidecar"]["env"], "maxModelTokens": 108}
    document = retriever_manifest(
        tiny_encoder,
        feedback={"source": "Reader"},
        reader={"model": str(tiny_model), "maxCompletionTokens": 4, "systemPrompt": "", "sidecar": sidecar},
        training={"maxSteps": 1},
        retrieval={"picks": 2},
    )
    (row,) = metrics_of(
        train(tmp_path, document, env={"PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])})
    )
    assert (row["grading/truncated"], row["grading/prompts_too_long"], row["reward"]) == (6, 6, 0)
