"""The optimiser that the settings give."""

import pytest
import torch
from transformers import TrainingArguments

from grpo_trainer.learner.optimizer import make_optimizer


@pytest.mark.parametrize(
    ("settings", "unread"),
    [
        ({"adam_beta1": 0.5, "adam_epsilon": 0.1}, []),
        ({"optim": "sgd", "optim_args": "momentum=0.9"}, []),
        ({"optim": "sgd", "adam_beta2": 0.5}, ["adam_beta2"]),
        ({"optim": "adafactor", "adam_epsilon": 0.1}, ["adam_epsilon"]),
        ({"optim_args": "momentum=0.9"}, ["optim_args"]),
    ],
)
def test_key_that_the_optimiser_does_not_read_is_warned_of(tmp_path, caplog, settings, unread):
    make_optimizer(torch.nn.Linear(2, 2), TrainingArguments(tmp_path, use_cpu=True, **settings))
    assert [record.args[0] for record in caplog.records if "no effect" in record.msg] == unread
