import pytest

from episodes.players import write_player
from gpu.devices import need_gpus
from support.tiny_model import write_tiny_model

# Heads of 64 are the narrowest that all of vLLM's attention kernels take.
_SHAPE = {"hidden_size": 128, "num_key_value_heads": 1}


@pytest.fixture(scope="session", autouse=True)
def _has_gpu():
    need_gpus(1)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), **_SHAPE)


@pytest.fixture(scope="session")
def player(tmp_path_factory):
    return write_player(tmp_path_factory.mktemp("player"), **_SHAPE)
