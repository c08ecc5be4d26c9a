"""The examples that the manual shows, and the published configs, changed only in model and size."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from episodes.players import batches_of
from importing.recipes import public
from support.in_process import train_manifest
from support.local import grpo, metrics_of, status_of, train
from support.runs import ROOT, merged, write_rows

SMALL = {"training": {"maxSteps": 1}, "logging": {"tensorboard": False}}


@pytest.mark.parametrize(
    ("name", "roles"), [("own-environment", ["agent"]), ("own-workflow", ["writer", "editor"])]
)
def test_example_trains_and_the_manual_shows_its_code(name, roles, player, tmp_path, monkeypatch):
    code, run = yaml.safe_load_all((ROOT / f"examples/{name}.yaml").read_text())
    ((file, source),) = code["data"].items()
    assert source in (ROOT / "docs/reference/agents.md").read_text()
    (tmp_path / file).write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(ROOT / "examples")
    train_manifest(tmp_path / "run", merged(run, {"spec": SMALL | {"model": {"name": str(player)}}}))
    (batch,) = batches_of(tmp_path / "run").values()
    assert [([t.role for t in each.rewarded], each.error) for each in batch] == [(roles, None)] * 8


def imported(pattern, *options):
    done = grpo("import", *public(pattern), *options)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout)


def run_small(folder, document, player, changes):
    spec = {
        "model": {"name": str(player)},
        "rollout": {"maxCompletionTokens": 4},
        "checkpoints": {"every": "100%"},
    }
    document = merged(merged(document, {"spec": spec}), {"spec": changes})
    run_dir = train(folder, document, options=["--cpu"])
    scores = [each["benchmarks"][0].get("score") for each in status_of(run_dir)["checkpoints"]]
    assert (len(scores) >= 1, None in scores) == (True, False)
    return metrics_of(run_dir)


@pytest.mark.acceptance
def test_ragens_config_runs(player, tmp_path):
    document = imported("other/ragen-*")
    shorter, (benchmark,) = {"maxTurns": 3, "maxPromptTokens": 2000}, document["spec"]["benchmarks"]
    changes = {
        "environment": shorter,
        "training": {"maxSteps": 2},
        "benchmarks": [merged(benchmark, {"environment": shorter})],
    }
    rows = run_small(tmp_path, document, player, changes)
    assert [(row["episodes/sequences"], row["episodes/steps"]) for row in rows] == [(32, 3)] * 2


@pytest.mark.acceptance
def test_rllms_config_runs_with_48_rows_a_batch(player, tmp_path):
    data = ROOT.parent / "shared/data/countdown"
    files = [
        write_rows(tmp_path / name, map(json.loads, (data / name).read_text().splitlines()[:8]))
        for name in ("train.jsonl", "test.jsonl")
        if data.exists()
    ] or ["", ""]
    document = imported("other/rllm-*", "--dataset", files[0], "--validation", files[1])
    rows = run_small(tmp_path, document, player, {"dataset": {"maxPromptTokens": 1024}})
    assert [row.get("episodes/sequences") for row in rows] == [48, *[None] * 5] * 2


@pytest.mark.acceptance
def test_frozen_lake_example_learns(tmp_path):
    """The first of its three seeds."""
    folder = shutil.copytree(ROOT / "examples/frozen-lake", tmp_path / "lake")
    subprocess.run([sys.executable, folder / "prepare.py"], check=True)
    start, sweep = yaml.safe_load_all((folder / "run.yaml").read_text())
    spec = merged(sweep["spec"]["template"]["spec"], {"training": {"seed": 1}})
    run_dir = train(folder, start, sweep | {"kind": "GRPORun", "spec": spec}, timeout=3600)
    assert status_of(run_dir / "lake")["best"]["beyondNoise"]
