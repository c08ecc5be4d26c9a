import pytest

from support.hub_standin import pointed_at_hub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with pointed_at_hub(monkeypatch, tmp_path) as hub:
        yield hub
