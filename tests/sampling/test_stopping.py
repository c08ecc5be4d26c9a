"""Each engine, under three layouts, for answers and episodes: two ranks, stopped during a generation."""

import json
import os

import pytest

from episodes.players import lake_manifest
from support.local import distance, metrics_of, status_of, train, weights_of
from support.runs import merged, tiny_manifest
from support.vllm import BIN, GAP, SYNCED, spied_sidecar, train_colocated

pytestmark = pytest.mark.acceptance

# Rank 1 of the first attempt gets SIGTERM at the first token of the third batch.
EVICTION = """
import os, signal, sys

is_trainer = sys.orig_argv[-2:] == ["-m", "grpo_trainer"]
if is_trainer and (os.environ["RANK"], os.environ["GRPO_ATTEMPT"]) == ("1", "1"):
    from grpo_trainer.orchestrator.rounds import Rounds
    from grpo_trainer.runtime.stopping import Stopper

    finish, on_token, armed = Rounds.finish, Stopper.on_token, []

    def arming(self, round_, state, **options):
        armed.extend([True] if state.global_step == 2 else [])
        return finish(self, round_, state, **options)

    def signalling(self):
        if armed:
            os.kill(os.getpid(), signal.SIGTERM)
            armed.clear()
        on_token(self)

    Rounds.finish, Stopper.on_token = arming, signalling
"""
ENGINES = ["Transformers", *(pytest.param(name, marks=pytest.mark.vllm) for name in ("Sidecar", "Colocated"))]
LAST = "exports/step-000000004"


@pytest.mark.parametrize("kind", ["answers", "episodes"])
@pytest.mark.parametrize("sharding", ["DDP", "ZeRO3", "FSDP2"])
@pytest.mark.parametrize("engine", ENGINES)
def test_stop_during_a_generation_loses_no_step(tmp_path, tiny_model, player, engine, sharding, kind):
    spec = {
        "workers": {"nodes": 2},
        "training": {"sharding": sharding},
        "checkpoints": {"every": 100},
        "rollout": spied_sidecar() if engine == "Sidecar" else {"engine": engine},
    }
    model = tiny_model if kind == "answers" else player
    document = merged(tiny_manifest(model) if kind == "answers" else lake_manifest(model), {"spec": spec})
    (tmp_path / "sitecustomize.py").write_text(EVICTION)
    env = {"PYTHONPATH": str(tmp_path), "PATH": os.pathsep.join([os.environ["PATH"], str(BIN)])}
    stopped = (train_colocated if engine == "Colocated" else train)(tmp_path / "stopped", document, env=env)

    assert [json.loads(line)["resumedStep"] for line in (stopped / "attempts.jsonl").open()] == [0, 2]
    status, rows = status_of(stopped), metrics_of(stopped)
    assert (status["lastInterruption"]["reason"], status["crashes"]) == ("Terminated", 0)
    assert [(row["step"], row["attempt"]) for row in rows] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert distance(weights_of(stopped / LAST), weights_of(model)) > 1e-3
    if engine == "Transformers":
        calm = train(tmp_path / "calm", document)
        assert distance(weights_of(stopped / LAST), weights_of(calm / LAST)) == 0
    else:
        assert (max(row[GAP] for row in rows) < SYNCED, any(row[GAP] for row in rows[2:])) == (True, True)
