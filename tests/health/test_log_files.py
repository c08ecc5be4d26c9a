"""Logs with a row on each line, as other trainers write and print them."""

import json
import math

import pytest

from grpo_api.errors import InputError
from grpo_trainer.health import load_history
from health.histories import reasons, sparse_rows
from support.local import grpo
from support.runs import ROOT

ROWS = {n: {"loss": 100.0 * n, "grad_norm": 2e3, "kl": math.nan, "rewards/f(x), y": 0.5} for n in (5, 10, 15)}


def bar(step):
    return f"\r {step}%|█▏   | {step}/90 [00:10<01:00,  1.2s/it]"


@pytest.mark.parametrize(
    ("line", "total"),
    [
        (lambda n, row: json.dumps(row | {"step": n}), None),
        (lambda n, row: json.dumps(row | {"global_step/max_steps": f"{n}/90"}), 90),
        (lambda n, row: json.dumps(row | {"current_steps": n, "total_steps": 90}), 90),
        (lambda n, row: json.dumps({f"train/{k}": v for k, v in (row | {"global_step": n}).items()}), None),
        (lambda n, row: f"[INFO] {row | {'global_step/max_steps': f'{n}/90'}}\n{{'eval_loss': 1}}", 90),
        (lambda n, row: f"Processed prompts: 50%|█| 4/8 [00:01]{bar(n)}\r   \r{row}\n{row}", 90),
        (lambda n, row: bar(n) + str({key: f"{value:.4g}" for key, value in row.items()}), 90),
    ],
)
def test_each_kind_of_line_gives_the_same_history(tmp_path, line, total):
    text = "".join(line(step, row) + "\n\n" for step, row in ROWS.items())
    (tmp_path / "train.log").write_text(text + '{"loss": 0.', encoding="utf-8")
    history = load_history(tmp_path / "train.log")
    loss = history.curve("loss")
    assert (list(loss.steps), list(loss.values), history.total_steps) == (
        [5, 10, 15],
        [500, 1e3, 1500],
        total,
    )
    assert (reasons(history), list(history.rewards)) == (["Diverged"], ["f(x), y"])


def test_rows_with_no_steps_are_counted_but_not_taken_for_single_steps(tmp_path):
    rows = [{key: row[key] for key in row if key != "step"} for row in sparse_rows(60)]
    rows = [row | {"grad_norm": 0.0, "frac_reward_zero_std": 0.8, "reward_std": 0.1} for row in rows]
    (tmp_path / "out.txt").write_text("\n".join(map(str, rows)))
    done = grpo("doctor", tmp_path / "out.txt")
    assert done.stdout.startswith("Step 6: 1 finding.\nThe log names no steps")
    assert "TooEarly" in done.stdout


def test_folder_of_ms_swift_with_one_row(tmp_path):
    (tmp_path / "logging.jsonl").write_text('{"loss": 0.1, "global_step/max_steps": "1/20"}\n')
    assert (load_history(tmp_path).step, load_history(tmp_path).total_steps) == (1, 20)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.log", "step:1 - actor/pg_loss:0.01 - critic/score/mean:0.2\n", "a log of verl"),
        ("a.jsonl", '{"step": 1, "data": {"actor/pg_loss": 0.1}}\n' * 2, "a log of verl"),
        ("a.json", '// my run\n{\n  "log_history": []\n}', "not valid JSON .*line 1"),
        ("a.csv", "Step,loss\n1,0.5\n", "a table"),
        ("events.out.tfevents.1.host", "\0", "TensorBoard"),
        ("a.jsonl", '{"prompt": "1 + 1"}\n' * 2, "no line has a loss"),
        ("a.jsonl", '{"step": 1, "loss": 1}\n{"step": 2, "loss": "0,5"}', "line 2: loss is '0,5'"),
    ],
)
def test_other_logs_are_refused_by_name(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load_history(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("early-divergence.json", ["Diverged"]),
        ("ordinary/nan-kl.json", []),
        ("ordinary/zero-gradient.json", ["NoUpdates"]),
        ("ordinary/logging.jsonl", ["NoUpdates"]),
    ],
)
def test_shared_samples(name, expected):
    if not (file := ROOT.parent / "shared/faults" / name).exists():
        pytest.skip(f"{file} is absent")
    assert reasons(load_history(file)) == expected
