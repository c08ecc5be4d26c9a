"""Findings advise only a checkpoint that exists, and pruning leaves one from before a collapse."""

import json
import math
import random
import re
import shutil

import pytest

from grpo_trainer.health import Monitor, diagnose, load_history
from grpo_trainer.storage.run_folder import RunFolder
from health.histories import changed, flat, noisy_rows, write_folder
from support.in_process import train_manifest
from support.runs import make_spec, rows_file, tiny_manifest

STEPS = 200
SHAPES = {
    "flat": lambda at: 0.5,
    "rise": lambda at: min(0.8, 0.2 + 1.5 * at),
    "cliff": lambda at: min(0.8, 0.2 + 1.5 * at) if at <= 0.6 else 0.05,
    "decline": lambda at: min(0.2 + 1.5 * at, 1.28 - 1.2 * at),
}


def trained(root, shape, every, seed=0):
    """Logs rewards of that shape, and saves and prunes as rank 0 does. Returns the steps that are left."""
    spec, noise = make_spec(training={"maxSteps": STEPS}), random.Random(seed)
    folder = RunFolder(root, 1, spec)
    folder.take_over()
    monitor = Monitor(root, spec)
    for step in range(1, STEPS + 1):
        logs = {"reward": SHAPES[shape]((step - 1) / STEPS) + noise.gauss(0, 0.04), "loss": 0.1}
        folder.log_metrics(step, logs)
        monitor.add(step, STEPS, logs)
        if step % every == 0:
            folder.staging.mkdir()
            (folder.staging / "optimizer.pt").write_text("state")
            spared = monitor.nearest_to_peak([*folder.checkpoint_steps(), step])
            folder.commit(folder.staging, step, STEPS, spared=spared)
    return folder.checkpoint_steps()


def message(path, reason):
    return next(finding.message for finding in diagnose(load_history(path)) if finding.reason == reason)


@pytest.mark.parametrize("shape", ["cliff", "decline"])
@pytest.mark.parametrize("every", [5, 20])
def test_checkpoint_from_near_the_peak_is_kept_and_advised(tmp_path, shape, every):
    kept, *newest = trained(tmp_path, shape, every)
    assert (newest, SHAPES[shape](kept / STEPS) > 0.6) == ([STEPS - every, STEPS], True)
    assert f"the checkpoint of step {kept}." in message(tmp_path, "Collapsed")


@pytest.mark.parametrize("shape", ["flat", "rise"])
def test_run_that_has_not_fallen_keeps_no_more_than_it_was_told(tmp_path, shape):
    assert trained(tmp_path, shape, 20) == [180, 200]


def test_kept_checkpoint_gives_way_on_a_tight_volume_and_is_then_not_advised(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert trained(tmp_path, "cliff", 20) == [180, 200]
    assert "No checkpoint from before that is left" in message(tmp_path, "Collapsed")


@pytest.mark.parametrize(
    ("saved", "advice"),
    [([30, 40, 48], "the checkpoint of step 40, with resumeFrom."), ([46, 48], "No checkpoint from before")],
)
def test_diverged_run_is_advised_the_newest_sound_checkpoint(tmp_path, saved, advice):
    write_folder(tmp_path, changed(noisy_rows(50, flat), range(45, 51), {"loss": math.nan}))
    for step in saved:
        (tmp_path / f"checkpoints/step-{step:09d}").mkdir(parents=True)
    assert advice in message(tmp_path, "Diverged")


@pytest.mark.parametrize(
    ("saved", "advice"),
    [
        ([], "if you have one"),
        ([100, 200], "the checkpoint of step 100."),
        ([200], "No checkpoint from before"),
    ],
)
def test_trl_run_is_advised_by_its_output_folder(tmp_path, saved, advice):
    state = {"log_history": noisy_rows(STEPS, SHAPES["cliff"]), "max_steps": STEPS}
    (tmp_path / "trainer_state.json").write_text(json.dumps(state))
    for step in saved:
        (tmp_path / f"checkpoint-{step}").mkdir()
    assert advice in message(tmp_path / "trainer_state.json", "Collapsed")


RISES_AND_FALLS = """
def reward(completions, level, **_):
    return [value + 0.01 * (index % 2) for index, value in enumerate(level)]
"""


@pytest.mark.slow
def test_trainer_keeps_the_checkpoint_that_its_finding_names(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "rises_and_falls.py").write_text(RISES_AND_FALLS)
    monkeypatch.syspath_prepend(tmp_path)
    rows = [{"prompt": "1 + 1", "level": SHAPES["cliff"](row / 80)} for row in range(80)]
    document = tiny_manifest(
        tiny_model,
        dataset={"path": rows_file(tmp_path, rows)},
        rewards=[{"name": "custom", "function": "rises_and_falls:reward"}],
        training={"maxSteps": 40},
        trainerArgs={"shuffle_dataset": False},
        checkpoints={"every": 4},
    )
    train_manifest(tmp_path / "run", document)
    findings = (tmp_path / "run/progress.json").read_text()
    advised = int(re.search(r"checkpoint of step (\d+), with resumeFrom", findings)[1])
    left = [int(path.name[5:]) for path in sorted(tmp_path.glob("run/checkpoints/step-*"))]
    assert (left, 16 <= advised <= 24) == ([advised, 36, 40], True)
