"""What reaches the trackers."""

import pytest

from support.in_process import train_here

MADE_UP_TOKEN = "hf_" + "aB3x" * 9


@pytest.mark.slow
def test_weights_and_biases_gets_the_spec_without_its_secrets(tmp_path, tiny_model, wandb_here):
    arguments = {"model_init_kwargs": {"token": MADE_UP_TOKEN}}
    train_here(tmp_path, tiny_model, logging={"wandb": {"project": "tests"}}, trainerArgs=arguments)
    wandb_here.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (b"model_init_kwargs" in log.read_bytes(), MADE_UP_TOKEN.encode() in log.read_bytes()) == (
        True,
        False,
    )
