"""A retired key of trainerArgs is refused where a run is made, and nowhere else."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from api.retired_cases import HARMLESS_CASES, RETIRED_CASES, VALUES
from controller.sweep_board import Board
from grpo_api.errors import InputError
from grpo_api.retired_args import MADE_BY_A_SWEEP, RETIRED
from grpo_api.validation import InvalidRun, parse_object
from grpo_cli import manifests
from grpo_cli.main import app
from grpo_operator.local.folders import load_object
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from support.local import write_manifest
from support.runs import ROOT, manifest, merged, sweep_manifest


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_each_retired_key_has_a_case():
    assert VALUES.keys() == RETIRED.keys()


@pytest.mark.parametrize(("document", "key"), RETIRED_CASES)
def test_new_object_is_refused_and_a_stored_one_is_planned(tmp_path, document, key):
    with pytest.raises(InvalidRun, match=rf"spec\.trainerArgs\.{key}: .*is retired, since .*remove it"):
        manifests.load_new(write_manifest(tmp_path, document))
    stored = parse_object(document, "")
    manifests.refuse_retired(stored, "", stored)
    for run in manifests.runs_of(stored, ""):
        assert first_objects(run, "Job", Settings())[-1]["kind"] == "Job"


@pytest.mark.parametrize("document", HARMLESS_CASES)
def test_default_is_accepted(tmp_path, document):
    assert manifests.load_new(write_manifest(tmp_path, document)).runs


@pytest.mark.parametrize("command", ["validate", "render", "run"])
def test_command_refuses_it_in_a_grid_and_writes_nothing(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    file = write_manifest(tmp_path, sweep_manifest(manifest(), grid={"trainerArgs.optim": ["sgd", "lomo"]}))
    with pytest.raises(InputError, match=r"optim: this choice is retired"):
        invoke(command, file)
    assert list(tmp_path.iterdir()) == [file]


def test_folder_that_has_it_is_shown_and_run_again_but_gets_no_other(tmp_path):
    shutil.copytree(ROOT / "tests/formats/0.1.0", tmp_path, dirs_exist_ok=True)
    folder, kept = tmp_path / "grpo", {"spec": {"trainerArgs": {"ignore_data_skip": True}}}
    stored = merged(load_object(folder).to_json(), kept) | {"status": {"phase": "Succeeded"}}
    (folder / "run.json").write_text(json.dumps(stored))
    file = write_manifest(tmp_path, stored)
    assert "Succeeded" in invoke("status", folder).stdout
    assert invoke("run", file, "--dir", folder).exit_code == 0
    with pytest.raises(InvalidRun, match="skip_memory_metrics: is retired") as caught:
        invoke("run", file, "--dir", folder, "--set", "trainerArgs.skip_memory_metrics=false")
    assert "ignore_data_skip" not in str(caught.value)


def test_stored_sweep_marks_only_the_runs_that_need_it():
    runs = Board(2, grid={"trainerArgs.ignore_data_skip": [False, True]}, maxConcurrent=2).settle().runs
    assert [run["metadata"].get("generateName") for run in runs.values()] == [None, MADE_BY_A_SWEEP]
    assert runs[2]["spec"]["trainerArgs"] == {"ignore_data_skip": True}
