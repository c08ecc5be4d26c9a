import os
import tempfile

import pytest

from grpo_trainer.runtime.garbage_collection import frozen_imports

# Set before libraries are imported. A test that needs the Hub starts a stand-in; the rest find a closed port.
_HOME = tempfile.TemporaryDirectory(prefix="grpo-tests-")
os.environ.update(
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HOME=_HOME.name,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    KUBECONFIG=os.environ.get("GRPO_TEST_KUBECONFIG", os.devnull),
    OMP_NUM_THREADS="1",
    VLLM_NO_USAGE_STATS="1",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
for _name in ("HF_TOKEN", "HF_HUB_CACHE", "E2B_API_KEY", "WANDB_API_KEY"):
    os.environ.pop(_name, None)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Accelerate collects garbage for each trainer, which takes up to a second among all these modules."""
    with frozen_imports():
        return (yield)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny_model import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    from episodes.players import write_player

    return write_player(tmp_path_factory.mktemp("player"))


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    from support.tiny_encoder import write_tiny_encoder

    return write_tiny_encoder(tmp_path_factory.mktemp("tiny-encoder"))


@pytest.fixture(scope="session")
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.fixture
def wandb_here(tmp_path, monkeypatch):
    """For a test that logs to W&B in its own process. W&B keeps its folder until it is torn down."""
    import wandb

    monkeypatch.setenv("WANDB_DIR", str(tmp_path))
    yield wandb
    wandb.teardown()
