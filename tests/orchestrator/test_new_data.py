"""Where in its data a run with `resumeFrom` begins."""

import json
import shutil

import pytest

from grpo_trainer.preflight.other_inputs import check_resume
from support.in_process import train_manifest
from support.local import distance, metrics_of
from support.runs import make_spec, rows_file, sft_manifest, tiny_manifest

ONE_EPOCH = {"maxSteps": None, "scheduler": "constant"}


def numbered(folder, first, batches, name="data.jsonl"):
    """Two prompts make a batch."""
    rows = [{"prompt": str(number), "solution": "1"} for number in range(first, first + 2 * batches)]
    return rows_file(folder, rows, name)


def grpo(model, path, source=None, step=None, **training):
    return tiny_manifest(
        model,
        dataset={"path": path},
        training=ONE_EPOCH | training,
        trainerArgs={"shuffle_dataset": False},
        checkpoints={"keep": 9},
        resumeFrom=source and {"folder": str(source), "step": step},
    )


def first_prompts(run_dir):
    """Of each step."""
    rows = map(json.loads, (run_dir / "samples.jsonl").read_text().splitlines())
    return {row["step"]: int(row["prompt"]) for row in rows if row["group"] == 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory, tiny_model):
    """A run of 4 steps, whose file has since been replaced by one of 6 batches."""
    folder = tmp_path_factory.mktemp("source")
    train_manifest(folder / "run", grpo(tiny_model, numbered(folder, 0, 4)))
    return folder / "run", numbered(folder, 100, 6)


@pytest.fixture(scope="module")
def second(tmp_path_factory, tiny_model, source):
    folder = tmp_path_factory.mktemp("second")
    return folder, train_manifest(folder, grpo(tiny_model, source[1], source[0]))


def test_new_data_is_read_whole_from_its_start(second):
    assert first_prompts(second[0]) == {5: 100, 6: 102, 7: 104, 8: 106, 9: 108, 10: 110}


def test_later_attempt_keeps_the_place_in_the_new_data(tmp_path, tiny_model, source, second):
    run_dir = shutil.copytree(second[0], tmp_path / "run")
    for step in ("08", "10"):
        shutil.rmtree(run_dir / f"checkpoints/step-0000000{step}")
    shutil.rmtree(run_dir / "exports")
    (run_dir / "exported.json").unlink()
    assert distance(train_manifest(run_dir, grpo(tiny_model, source[1], source[0]), 2), second[1]) == 0
    assert first_prompts(run_dir) == first_prompts(second[0])


@pytest.mark.slow
def test_same_data_under_another_name_goes_on_where_it_was(tmp_path, tiny_model, second):
    moved = numbered(tmp_path, 100, 6, "moved.jsonl")
    train_manifest(tmp_path / "run", grpo(tiny_model, moved, second[0], 8, maxSteps=11))
    assert first_prompts(tmp_path / "run") == {9: 108, 10: 110, 11: 100}


def test_preflight_counts_the_epochs_of_new_data_from_the_checkpoint(tiny_model, source):
    spec = make_spec(**grpo(tiny_model, source[1], source[0])["spec"])
    check = check_resume(spec, source[0], total_steps=3)
    assert (check.level, "read from its start" in check.message) == ("Passed", True)


@pytest.mark.slow
def test_supervised_run_takes_a_whole_epoch_of_new_data(tmp_path, tiny_model):
    def sft(path, **spec):
        training = ONE_EPOCH | {"perDeviceBatchSize": 2}
        return sft_manifest(tiny_model, dataset={"path": path}, training=training, **spec)

    train_manifest(tmp_path / "first", sft(numbered(tmp_path, 0, 4)))
    new, start = numbered(tmp_path, 100, 3, "new.jsonl"), {"folder": str(tmp_path / "first")}
    train_manifest(tmp_path / "next", sft(new, resumeFrom=start))
    rows = metrics_of(tmp_path / "next")
    assert [(row["step"], round(3 * row["epoch"])) for row in rows] == [(5, 1), (6, 2), (7, 3)]
