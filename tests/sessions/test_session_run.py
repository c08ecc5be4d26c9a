"""The workflow of docs/reference/sessions.md, in a whole local run."""

import json
import re

import pytest

from grpo_trainer.episodes.traces import read_episodes
from support.local import train
from support.router import need_jail
from support.runs import ROOT, tiny_manifest
from support.tiny_model import write_tiny_model

pytestmark = pytest.mark.acceptance

RIGHT = "sort words.txt > sorted.txt"
COMMANDS = [f"{each} # {n}" for each in (RIGHT, "cp words.txt sorted.txt", "kill -9 0") for n in range(100)]


def test_a_run_starts_a_router_and_rewards_what_the_commands_did(tmp_path):
    need_jail()
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/reference/sessions.md").read_text(), re.DOTALL)[
        1
    ]
    code = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "code"},
        "data": {"mine.py": source},
    }
    row = {"prompt": "Sort them.", "words": "b\na\n", "sorted": "a\nb\n"}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 8)
    run = tiny_manifest(
        write_tiny_model(tmp_path / "model", COMMANDS),
        dataset={"path": str(tmp_path / "rows.jsonl")},
        rewards=None,
        workflow={"name": "custom", "function": "mine:sort_words", "configMap": "code"},
        sandbox={"sessions": {"perReplica": 3}},
        algorithm={"generations": 8},
        episodes={"groups": 2},
        training={"maxSteps": 1},
        rollout={"maxCompletionTokens": 1},
    )
    traces = train(tmp_path, code, run).glob("traces/**/*.jsonl.gz")
    played = [episode.trajectories[0] for trace in traces for episode in read_episodes(trace)]
    assert len(played) == 16
    assert {(each.steps[0].reply.startswith(RIGHT), each.reward) for each in played} == {
        (True, 1),
        (False, 0),
    }
