"""Training with a user's reward that fails."""

import pytest

from grpo_trainer.core.errors import RewardError
from support.in_process import train_here
from support.local import metrics_of
from support.runs import rows_file

FAILING = [{"name": "custom", "function": "support.own_rewards:failing_on_some"}]


def train_on(folder, model_dir, rows, rewards):
    spec = {"training": {"perDeviceBatchSize": 16, "maxSteps": 4}, "trainerArgs": {"shuffle_dataset": False}}
    rows = [{"prompt": f"Say {n}", **row} for n, row in enumerate(rows)]
    train_here(folder / "run", model_dir, dataset={"path": rows_file(folder, rows)}, rewards=rewards, **spec)
    return metrics_of(folder / "run")


def test_failures_and_bad_rows_are_counted_and_shown_and_the_run_goes_on(tmp_path, tiny_model, caplog):
    rows = [
        {"fails": n in (1, 8, 9, 10), "nums": "none" if n == 5 else [1, 2], "target": 3} for n in range(16)
    ]
    steps = train_on(tmp_path, tiny_model, rows, [*FAILING, {"name": "countdown"}])
    assert [step["grading/reward_errors"] for step in steps] == [4, 0, 12, 0]
    assert [step["grading/bad_rows"] for step in steps] == [0, 4, 0, 0]
    assert all(step["grad_norm"] > 0 for step in steps)
    assert "line 2: reward failing_on_some" in caplog.text
    assert 'raise KeyError("no such jar")' in caplog.text
    assert "line 6: countdown needs a list of numbers" in caplog.text


def test_failure_on_most_completions_step_after_step_ends_the_run(tmp_path, tiny_model):
    with pytest.raises(RewardError, match=r"3 batches in a row \(12 of 16 in the last\).*no such jar"):
        train_on(tmp_path, tiny_model, [{"fails": n % 4 > 0} for n in range(16)], FAILING)
    assert len(metrics_of(tmp_path / "run")) == 2
