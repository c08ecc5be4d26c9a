"""`grpo preflight`, and the two Jobs under `grpo run`."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from grpo_cli.main import app
from preflight.checking import SUMS
from support.hub_standin import WRITE_TOKEN, running_hub
from support.local import condition, grpo, status_of, train, write_manifest
from support.router import need_jail
from support.runs import rows_file, tiny_manifest


@pytest.fixture
def preflight(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def preflight(*documents, options=("--json",)):
        file = write_manifest(tmp_path / "project", *documents)
        return CliRunner().invoke(app, ["preflight", str(file), *options], catch_exceptions=False)

    (tmp_path / "project").mkdir()
    return preflight


def reasons(done):
    reports = map(json.loads, done.stdout.splitlines())
    return [[c["reason"] for c in report["checks"] if c["level"] != "Passed"] for report in reports]


def config_map(name, source):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"mine.py": source}}


def test_sweep_for_gpus_is_checked_with_its_config_maps_and_a_sandbox(preflight, tmp_path, tiny_model):
    need_jail()
    rows_file(
        tmp_path / "project", [row | {"verification_info": [{"input": "", "output": "1"}]} for row in SUMS]
    )
    rewards = [{"name": "custom", "function": "mine:f", "configMap": "good"}, {"name": "code"}]
    run = tiny_manifest(tiny_model, dataset={"path": "rows.jsonl"}, rewards=rewards, workers={"gpus": 8})
    grid = [{"field": "rewards.0.configMap", "values": ["good", "bad"]}]
    done = preflight(
        run | {"kind": "GRPOSweep", "spec": {"template": {"spec": run["spec"]}, "grid": grid}},
        config_map("good", "def f(completions, **_):\n print('noise')\n return list(map(len, completions))"),
        config_map("bad", "def f(**_): return 1"),
    )
    assert (done.exit_code, reasons(done)) == (1, [[], ["RewardFailed"]])
    assert "code gives a right answer 1" in done.stdout


def test_what_cannot_be_reached_from_here_is_explained(preflight, tiny_model):
    run = tiny_manifest(
        tiny_model,
        model={"name": None, "fromRun": {"name": "warm-up"}},
        hub={"repo": "org/model", "secretName": "hf"},
        resumeFrom={"claimName": "old", "folder": "old"},
    )
    done = preflight(run, options=())
    assert (done.exit_code, done.stdout.count("NotChecked")) == (0, 3)
    assert "runs/warm-up does not hold" in done.stdout
    assert (
        reasons(preflight(run, options=("--json", "--set", "dataset.promptColumn=x")))[0][0]
        == "MissingColumn"
    )


def test_bad_manifest_exits_with_2(tmp_path):
    done = grpo("preflight", write_manifest(tmp_path, tiny_manifest("model", rewards=[])))
    assert (done.returncode, done.stdout) == (2, "")
    assert "spec.rewards" in done.stderr


@pytest.mark.acceptance
def test_wrong_column_starts_no_attempt_and_the_mended_run_passes_both_jobs(preflight, tmp_path, tiny_model):
    spec = {"preflight": {"enabled": True}, "training": {"maxSteps": 1}, "hub": {"repo": "org/model"}}
    with running_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN}
        run_dir = train(
            tmp_path, tiny_manifest(tiny_model, dataset={"promptColumn": "promt"}, **spec), env=env, exits=1
        )
        status = status_of(run_dir)
        assert (status["phase"], condition(status, "Checked")["reason"]) == ("Failed", "MissingColumn")
        assert not list(run_dir.glob("logs/attempt-*"))
        assert not hub.repos

        status = status_of(train(tmp_path, tiny_manifest(tiny_model, **spec), env=env))
    assert (status["phase"], condition(status, "Checked")["reason"]) == ("Succeeded", "Passed")
    assert status["preflight"]["finished"] == ["hub", "check"]

    shutil.copytree(run_dir, tmp_path / "runs/tiny")
    done = preflight(
        tiny_manifest(
            tiny_model, "next", model={"name": None, "fromRun": {"name": "tiny", "kind": "GRPORun"}}
        )
    )
    assert (done.exit_code, reasons(done)) == (0, [[]])
    assert "(final export) has" in done.stdout


def test_what_a_rewards_own_process_prints_stays_out_of_the_json(preflight, tiny_model, capfd):
    source = (
        "import os\ndef f(completions, **_):\n os.system('echo noise')\n return list(map(len, completions))"
    )
    rewards = [{"name": "custom", "function": "mine:f", "configMap": "loud"}]
    assert reasons(preflight(tiny_manifest(tiny_model, rewards=rewards), config_map("loud", source))) == [[]]
    printed = capfd.readouterr()
    assert ("noise" in printed.out, "noise" in printed.err) == (False, True)
