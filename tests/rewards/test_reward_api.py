"""What a manifest may say about a reward."""

import pytest
from pydantic import ValidationError

from grpo_api.rewards import PARAMETERS, Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.reward_columns import required_columns
from rewards.harness import make_grader
from rewards.reward_cases import CASES


@pytest.mark.parametrize(("fields", "refusal"), CASES)
def test_rules(fields, refusal):
    messages = [problem.message for problem in Reward.model_validate(fields).problems()]
    assert [refusal in message for message in messages] == ([True] if refusal else [])


def test_the_cases_break_every_rule_of_the_api_server():
    refusals = [refusal for _, refusal in CASES if refusal]
    assert [rule for rule in Reward.rules if not any(text in rule.message for text in refusals)] == []


def test_every_parameter_belongs_to_some_reward():
    assert set(Reward.model_fields) - {"name", "weight", "alias"} == set(PARAMETERS)


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "format", "pattern": "(unclosed"},
        {"name": "repetition_penalty", "maxPenalty": 0.5},
        {"name": "custom", "function": "rewards.py"},
        {"name": "accuracy", "alias": "has space"},
        {"name": "judge", "url": "https://me:password@judge.example/v1"},
        {"name": "judge", "requestArgs": {"stream": True}},
    ],
)
def test_values_that_cannot_work_are_refused(fields):
    with pytest.raises(ValidationError):
        Reward.model_validate(fields)


def test_labels_and_columns():
    rewards = [
        Reward(name="accuracy", column="answer", alias="exact"),
        Reward(name="cosine"),
        Reward(name="binary_code"),
        Reward(name="custom", function="pkg.rewards:judge.brevity"),
    ]
    assert [reward.label for reward in rewards] == ["exact", "cosine", "binary_code", "brevity"]
    assert [reward.runs_code for reward in rewards] == [False, False, True, False]
    assert required_columns(rewards) == {
        "answer": "exact",
        "solution": "cosine",
        "verification_info": "binary_code",
    }


def test_two_rewards_with_one_label_are_refused():
    with pytest.raises(RewardError, match=r"2 rewards are called format.*alias"):
        make_grader(["format", {"name": "format", "pattern": "a"}])
