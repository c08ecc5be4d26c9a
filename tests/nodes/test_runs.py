"""Whole runs of two pods under `grpo run`, whose second rank has bad hardware."""

import json
from datetime import datetime

import pytest

from grpo_api.status import Goodput
from grpo_operator.endings import _FATAL_SIGNAL
from nodes.checked_ranks import FAULTY
from support.local import condition, grpo, metrics_of, status_of, train
from support.runs import merged, retriever_manifest, sft_manifest, tiny_manifest

pytestmark = pytest.mark.acceptance


def with_faults(document, faults, sharding=None):
    env = [{"name": "PYTHONPATH", "value": str(FAULTY)}, {"name": "FAULTS_OF_RANK_1", "value": faults}]
    spec = {
        "workers": {"nodes": 2, "env": env},
        "training": {"maxSteps": 26, "sharding": sharding},
        "checkpoints": {"every": 5},
        "restarts": {"limit": 2, "backoffSeconds": 0},
    }
    return merged(document, {"spec": spec})


def test_failed_check_crash_and_slow_rank_are_told_and_their_time_is_accounted_for(tiny_model, tmp_path):
    folder = train(tmp_path, with_faults(sft_manifest(tiny_model), "miscounts,segfaults,throttled", "FSDP2"))
    status, starts = status_of(folder), list(map(json.loads, (folder / "attempts.jsonl").open()))
    check, crash = (start["previous"] for start in starts)
    assert (check["reason"], "Pod 1: at rank 1" in check["message"]) == ("NodeCheckFailed", True)
    assert _FATAL_SIGNAL.search(crash["message"])
    assert condition(status, "SlowRank")["message"].startswith("Rank 1 takes")

    goodput = Goodput.model_validate(status["goodput"])
    kept = sum(row["time/updating"] for row in metrics_of(folder))
    assert goodput.kept_seconds == pytest.approx(kept, abs=0.5)
    assert min(goodput.start_up_seconds, goodput.redone_seconds, goodput.save_seconds) > 0
    assert sum(goodput.parts().values()) == pytest.approx(goodput.allocated_seconds)
    created = json.loads((folder / "run.json").read_text())["metadata"]["creationTimestamp"]
    life = datetime.fromisoformat(status["completionTime"]) - datetime.fromisoformat(created)
    assert status["activeSeconds"] - 3 <= goodput.allocated_seconds <= life.total_seconds() + 2

    assert "Goodput" in grpo("status", folder).stdout
    grpo("report", folder, "--output", tmp_path / "report.html")
    assert "in which training pods had nodes" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("kind", ["GRPORun", "RetrieverRun"])
def test_other_kinds_name_their_slow_rank(kind, tiny_model, tiny_encoder, tmp_path):
    document = with_faults(retriever_manifest(tiny_encoder), "throttled")
    if kind == "GRPORun":
        document = with_faults(
            tiny_manifest(tiny_model, rollout={"maxCompletionTokens": 2}), "throttled", "ZeRO3"
        )
    assert condition(status_of(train(tmp_path, document)), "SlowRank")["message"].startswith("Rank 1 takes")
