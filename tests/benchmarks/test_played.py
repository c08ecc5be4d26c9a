"""A second start of a benchmark that is played."""

import json
import sys

import pytest

from episodes.players import lake_manifest, workflow_manifest
from grpo_api.errors import Outage
from grpo_api.validation import parse_run
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from rewards.harness import read_rows
from support.runs import rows_file

pytestmark = pytest.mark.xdist_group("benchmarks")

WORKFLOW = """
from episodes.own import troubled

PLAYED, AWAY = [], set()

async def flow(task):
    PLAYED.append(note := task.row["note"])
    task.row["trouble"] = "away" if note in AWAY else "fine"
    return await troubled(task)
"""

PEEKING = """
from pathlib import Path
from episodes.own import troubled

STORED = []

async def flow(task):
    STORED.append(Path("{file}").read_text().count("\\n"))
    return await troubled(task)
"""


def score(document, folder):
    """Scores step 0 even if it has a summary. Returns the new summary and the lines of episodes.jsonl."""
    spec = parse_run(document, "").spec
    results = folder / "benchmarks" / spec.benchmarks[0].label / "step-000000000"
    (results / "summary.json").unlink(missing_ok=True)
    score_step(spec, folder, label=spec.benchmarks[0].label, step=0, devices=(), graders=Graders())
    return json.loads((results / "summary.json").read_text()), read_rows(results / "episodes.jsonl")


def replies(rows):
    return [[turn["reply"] for each in row["trajectories"] for turn in each["steps"]] for row in rows]


def lakes(player, **fields):
    benchmark = {"name": "environment", "limit": 3, "samples": 2, "temperature": 1}
    return lake_manifest(player, benchmarks=[benchmark | fields])


def test_environment_that_was_cut_short_keeps_its_episodes_and_ends_the_same(player, tmp_path):
    summary, whole = score(lakes(player), tmp_path)
    file = tmp_path / "benchmarks/environment/step-000000000/episodes.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    file.write_text(lines[4] + json.dumps(whole[1] | {"seconds": 999}) + "\n" + lines[2][:40])
    resumed_summary, resumed = score(lakes(player), tmp_path)
    assert (replies(resumed), resumed[1]["seconds"], resumed[4]) == (replies(whole), 999, whole[4])
    assert resumed_summary["score"] == summary["score"]
    assert resumed_summary["means"] == pytest.approx(summary["means"], abs=1e-4)

    assert score(lakes(player, samples=3), tmp_path)[1][:2] == resumed[:2]
    assert 999 not in [row["seconds"] for row in score(lakes(player, temperature=0.5), tmp_path)[1]]
    assert score(lakes(player), tmp_path)[1] == resumed


def test_workflow_plays_again_only_what_met_an_outage_until_its_code_changes(player, tmp_path, monkeypatch):
    (source := tmp_path / "counted_flow.py").write_text(WORKFLOW)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "counted_flow", raising=False)
    from counted_flow import AWAY, PLAYED

    document = workflow_manifest(
        player,
        {"name": "custom", "function": "counted_flow:flow", "successReward": 0},
        benchmarks=[{"name": "workflow", "path": rows_file(tmp_path, [{"note": n} for n in range(4)])}],
    )

    def played():
        PLAYED.clear()
        assert score(document, tmp_path)[0]["problems"] == 4
        return sorted(PLAYED)

    AWAY.add(2)
    with pytest.raises(Outage):
        played()
    AWAY.clear()
    assert (played(), played()) == ([2], [])
    source.write_text(f"{WORKFLOW}# edited\n")
    assert played() == [0, 1, 2, 3]


def test_episodes_are_on_disk_while_others_are_still_played(player, tmp_path, monkeypatch):
    file = tmp_path / "benchmarks/workflow/step-000000000/episodes.jsonl"
    (tmp_path / "peeking_flow.py").write_text(PEEKING.format(file=file))
    monkeypatch.syspath_prepend(tmp_path)
    document = workflow_manifest(
        player,
        {"name": "custom", "function": "peeking_flow:flow"},
        episodes={"maxConcurrent": 1},
        benchmarks=[{"name": "workflow", "path": rows_file(tmp_path, [{"trouble": n} for n in range(3)])}],
    )
    score(document, tmp_path)
    assert sys.modules["peeking_flow"].STORED == [0, 1, 2]
