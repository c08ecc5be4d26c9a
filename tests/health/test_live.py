"""Hard evidence in runs that really train: the run reports it in its first steps, as `grpo doctor` does."""

import json

import pytest

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.health import diagnose, load_history
from support.in_process import train_here
from support.local import metrics_of

pytestmark = pytest.mark.slow


def own(*names):
    return [{"name": "custom", "function": f"health.live_rewards:{name}"} for name in names]


def reported(folder):
    """The findings that the run gave the operator, by reason."""
    findings = json.loads((folder / "progress.json").read_text())["findings"]
    assert findings == [finding.to_json() for finding in diagnose(load_history(folder))]
    return {finding["reason"]: finding for finding in findings}


def test_a_loss_of_hundreds_stops_the_run(tmp_path, tiny_model):
    training = {"scheduler": "constant", "learningRate": 0.3, "maxSteps": 12}
    with pytest.raises(RunFailure, match=r"since step 2\. At step 4, loss is"):
        train_here(
            tmp_path, tiny_model, rewards=own("every_other"), algorithm={"beta": 100}, training=training
        )
    assert list(reported(tmp_path)) == ["Diverged"]
    assert len(metrics_of(tmp_path)) == 4


def test_a_mask_that_takes_every_token_updates_nothing(tmp_path, tiny_model):
    never_ending = {"maxCompletionTokens": 1, "topK": 1}
    spec = {"algorithm": {"maskTruncated": True, "beta": 0.04}, "rollout": never_ending}
    train_here(tmp_path, tiny_model, rewards=own("every_other"), training={"maxSteps": 3}, **spec)
    assert [step["grad_norm"] for step in metrics_of(tmp_path)] == [0, 0, 0]
    assert list(reported(tmp_path)) == ["NoUpdates"]


def test_a_main_reward_that_falls_to_zero_and_one_that_fails(tmp_path, tiny_model):
    rewards = own("layout", "failing_once", "correctness")
    train_here(tmp_path, tiny_model, rewards=rewards, training={"maxSteps": 6})
    found = reported(tmp_path)
    assert list(found) == ["RewardHacking", "GradingErrors"]
    assert found["RewardHacking"]["sinceStep"] == 4
