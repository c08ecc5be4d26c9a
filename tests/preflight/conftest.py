import functools

import pytest

from preflight import checking
from support.hub_standin import pointed_at_hub


@pytest.fixture
def check(tmp_path, tiny_model):
    return functools.partial(checking.check, tmp_path, tiny_model)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with pointed_at_hub(monkeypatch, tmp_path) as hub:
        yield hub
