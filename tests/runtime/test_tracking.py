"""What reaches the trackers."""

import pytest

from support.in_process import train_here

MADE_UP_TOKEN = "hf_" + "aB3x" * 9


@pytest.mark.slow
def test_weights_and_biases_gets_the_spec_without_its_secrets(tmp_path, tiny_model, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    arguments = {"model_init_kwargs": {"token": MADE_UP_TOKEN}}
    try:
        train_here(tmp_path, tiny_model, logging={"wandb": {"project": "tests"}}, trainerArgs=arguments)
    finally:
        wandb.teardown()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (b"model_init_kwargs" in log.read_bytes(), MADE_UP_TOKEN.encode() in log.read_bytes()) == (
        True,
        False,
    )
