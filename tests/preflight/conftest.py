import functools

import pytest
from huggingface_hub import constants

from preflight import checking
from support.hub_standin import running_hub


@pytest.fixture
def check(tmp_path, tiny_model):
    return functools.partial(checking.check, tmp_path, tiny_model)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The client reads its variables once, as it is imported."""
    with running_hub() as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("datasets.config.HF_ENDPOINT", hub.url)
        yield hub
