import json
import math
import subprocess
import sys

import pytest

from grpo_api.errors import InputError
from grpo_trainer.health import load_history
from health.histories import append_rows, changed, flat, noisy_rows, reasons, write_folder, write_state
from support.local import grpo
from support.runs import manifest, sweep_manifest

HEALTHY = noisy_rows()


def test_command_prints_findings_and_exits_0_without_heavy_libraries(tmp_path):
    state = write_state(tmp_path / "state.json", noisy_rows(200, flat), max_steps=200, save_steps=500)
    command = [sys.executable, "-X", "importtime", "-m", "grpo_cli", "doctor", state, "--json"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    findings = json.loads(done.stdout)["findings"]
    assert [finding["reason"] for finding in findings] == ["NotImproving", "NoCheckpoints"]
    assert all(set(finding) == {"reason", "message"} for finding in findings)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers", "pandas", "pyarrow"}


def test_command_speaks_to_people(tmp_path):
    rows = changed(HEALTHY[:5], [5], {"loss": None})
    done = grpo("doctor", write_folder(tmp_path, rows, training={"maxSteps": 200}))
    assert done.stdout.startswith("Step 5 of 200: 1 finding.\nAt step 5, loss is not finite.")
    assert "TooEarly" in done.stdout


def test_command_exits_2_with_one_message(tmp_path):
    done = grpo("doctor", tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert f"{tmp_path}: this folder has no metrics.jsonl" in done.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read"),
        (b"", "the file is empty"),
        (b'{"log_history": [{"step": 1', "line 1 column 28"),
        (b'{"model_type": "llama"}', "no list named log_history"),
        (b'{"log_history": [{"loss": 1}]}', r"log_history\[0\] is not an object with a step"),
        (b'{"log_history": [{"step": 1, "loss": "0,5"}]}', r"log_history\[0\].loss is '0,5'"),
        (b"\x80\x02weights", "not UTF-8"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "x.json").write_bytes(content)
    with pytest.raises(InputError, match=f"x.json.*{cause}"):
        load_history(tmp_path / "x.json")


def test_newest_checkpoint_of_an_output_folder_is_read(tmp_path):
    for step in (90, 200):
        write_state(tmp_path / f"checkpoint-{step}/trainer_state.json", HEALTHY[:step])
    write_state(tmp_path / "trainer_state.json", HEALTHY[:50])
    assert load_history(tmp_path).step == 200
    assert load_history(tmp_path / "checkpoint-90").step == 90


def test_old_names_are_read_as_the_new(tmp_path):
    row = {"step": 1, "reward": 1, "rewards/right": 1, "completion_length": 9, "clipped_completions_ratio": 0}
    curves = load_history(write_state(tmp_path / "s.json", [row])).curves
    assert set(curves) == {
        "reward",
        "rewards/right/mean",
        "completions/mean_length",
        "completions/clipped_ratio",
    }


def test_rows_of_evaluations_and_the_closing_summary_are_passed_over(tmp_path):
    rows = [*HEALTHY, {"step": 200, "eval_reward": 0.0}, {"step": 200, "train_loss": 0.0}]
    assert len(load_history(write_state(tmp_path / "s.json", rows)).curve("reward")) == 200


@pytest.mark.parametrize("value", [math.nan, math.inf, None, "NaN", "-inf"])
def test_every_spelling_of_a_broken_number_counts(tmp_path, value):
    rows = changed(HEALTHY, range(190, 201), {"loss": value})
    assert reasons(load_history(write_state(tmp_path / "s.json", rows))) == ["Diverged"]


def test_metric_that_is_always_null_was_not_measured(tmp_path):
    rows = changed(HEALTHY, range(201), {"kl": None, "grad_norm": None})
    assert reasons(load_history(write_state(tmp_path / "s.json", rows))) == []


def test_folder_may_be_torn_and_may_repeat_steps(tmp_path):
    write_folder(tmp_path, changed(HEALTHY[:120], range(110, 121), {"loss": None}))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 121, "lo\n')
    append_rows(tmp_path / "metrics.jsonl", HEALTHY[100:])
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write('{"step": 201, "é'.encode()[:-1])
    for name in ("spec.json", "progress.json"):
        (tmp_path / name).write_text('{"spec": {"mo')
    history = load_history(tmp_path / "metrics.jsonl")
    assert (list(history.curve("reward").steps), reasons(history)) == (list(range(1, 201)), [])


def test_metrics_of_another_tool_are_not_taken_for_a_new_run(tmp_path):
    append_rows(tmp_path / "metrics.jsonl", [{"iteration": n, "train/return": 0.5} for n in range(9)])
    with pytest.raises(InputError, match="no line is UTF-8 JSON with a step"):
        load_history(tmp_path)


def test_folder_of_a_sweep_is_not_taken_for_a_run_with_no_steps(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(sweep_manifest(manifest())))
    with pytest.raises(InputError, match="Name one of the runs"):
        load_history(tmp_path)


def test_run_that_saves_by_epoch_is_not_said_to_have_no_checkpoints(tmp_path):
    settings = {"max_steps": 200, "save_steps": 500}
    write_state(tmp_path / "checkpoint-200/trainer_state.json", HEALTHY, **settings)
    assert reasons(load_history(tmp_path)) == ["NoCheckpoints"]
    write_state(tmp_path / "checkpoint-100/trainer_state.json", HEALTHY[:100], **settings)
    assert reasons(load_history(tmp_path)) == []


@pytest.mark.parametrize("name", ["percentage_correct", "information_accuracy"])
def test_main_reward_is_not_taken_for_one_of_form_by_part_of_a_word(tmp_path, name):
    rows = noisy_rows(200, flat, form=lambda fraction: fraction)
    rows = [{key.replace("accuracy", name): value for key, value in row.items()} for row in rows]
    assert reasons(load_history(write_state(tmp_path / "state.json", rows))) == ["RewardHacking"]
