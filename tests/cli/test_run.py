import json
import signal
import subprocess

import pytest

from support.local import (
    GRPO,
    condition,
    distance,
    eventually,
    grpo,
    metrics_of,
    status_of,
    train,
    weights_of,
    write_manifest,
)
from support.runs import tiny_manifest

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("undisturbed run")]

# It holds step 7 for as long as a file exists, so that a test can stop the run there.
REWARD = """
import os, time

def letters(completions, trainer_state, solution, **_):
    while trainer_state.global_step == 6 and os.path.exists(os.environ.get("HOLD", "")):
        open(os.environ["HOLD"] + ".reached", "w").close()
        time.sleep(0.05)
    return [sum(map(str.isalpha, turns[0]["content"])) / 8 for turns in completions]
"""


def documents(model, **changes):
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "mine"},
        "data": {"mine.py": REWARD},
    }
    run = tiny_manifest(
        model,
        rewards=[
            {"name": "custom", "function": "mine:letters", "configMap": "mine", "timeoutSeconds": 900},
            {"name": "accuracy"},
        ],
        algorithm={"iterations": 2},
        training={"maxSteps": 12, "perDeviceBatchSize": 32},
        checkpoints={"every": 3, "keep": 2},
        **changes,
    )
    return config_map, run


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    logging = {"tensorboard": True, "completions": True, "wandb": {"project": "tests"}}
    return train(tmp_path_factory.mktemp("finished"), *documents(tiny_model, logging=logging))


def test_run_learns_and_leaves_a_model(finished, tiny_model):
    status, rewards = status_of(finished), [row["reward"] for row in metrics_of(finished) if "reward" in row]
    assert (status["phase"], status["display"]["step"]) == ("Succeeded", "12/12")
    assert rewards[-1] > rewards[0] + 0.1
    assert distance(weights_of(finished / status["checkpoints"][-1]["path"]), weights_of(tiny_model)) > 1e-3


def test_metrics_and_completions_reach_their_trackers(finished):
    import pyarrow.parquet
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    losses = EventAccumulator(str(finished / "tensorboard")).Reload().Scalars("train/loss")
    assert [event.step for event in losses] == list(range(1, 13))
    table = pyarrow.parquet.read_table(min(finished.glob("completions/*.parquet")))
    assert {"prompt", "completion", "letters", "accuracy"} <= set(table.column_names)
    (log,) = finished.glob("wandb/offline-run-*/*.wandb")
    assert b"train/rewards/letters/mean" in log.read_bytes()


def test_status_and_logs_read_the_folder(finished):
    assert json.loads(grpo("status", finished, "--json").stdout) == status_of(finished)
    assert "12/12" in grpo("status", finished, "--watch").stdout
    assert "Step 12: " in grpo("logs", finished, "--follow").stdout


def test_finished_run_is_not_run_again_and_cannot_be_changed(finished):
    command, before = ("run", finished.parent / "run.yaml", "--dir", finished), status_of(finished)
    assert grpo(*command).returncode == 0
    done = grpo(*command, "--set", "training.learningRate=0.1")
    assert (done.returncode, "spec.training: cannot change" in done.stderr) == (2, True)
    assert status_of(finished) == before


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and `grpo run` would inherit that from pytest."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_stopped_run_resumes_to_the_same_weights(finished, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOLD", str(hold := tmp_path / "hold"))
    hold.touch()
    run_dir, file = tmp_path / "run", write_manifest(tmp_path, *documents(tiny_model))
    with subprocess.Popen([GRPO, "run", file, "--dir", run_dir], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(tmp_path.joinpath("hold.reached").exists)
            assert "another `grpo run` is using" in grpo("run", file, "--dir", run_dir).stderr
            process.send_signal(signal.SIGINT)
            eventually(
                lambda: "SIGTERM: stopping" in (run_dir / "logs/attempt-1/pod-0/pytorch.log").read_text()
            )
        finally:
            hold.unlink()
    assert (process.returncode, condition(status_of(run_dir), "Running")["reason"]) == (130, "Stopped")
    train(tmp_path, *documents(tiny_model))
    assert "Resuming after step 6" in grpo("logs", run_dir).stdout
    assert [row["step"] for row in metrics_of(run_dir)] == list(range(1, 13))
    assert distance(*(weights_of(folder / "exports/step-000000012") for folder in (run_dir, finished))) == 0


@pytest.mark.acceptance
def test_missing_column_exits_1_with_the_reason_in_the_status(tmp_path, tiny_model):
    document = tiny_manifest(tiny_model, dataset={"promptColumn": "problem"}, restarts={"limit": 3})
    status = status_of(train(tmp_path, document, exits=1))
    assert (condition(status, "Failed")["reason"], status["attempt"]["number"]) == ("MissingColumn", 1)


def test_run_that_needs_gpus_points_to_the_cpu(tmp_path, tiny_model):
    file = write_manifest(tmp_path, tiny_manifest(tiny_model, workers={"gpus": 8}))
    done = grpo("run", file, cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, "add --cpu" in done.stderr) == (2, True)
