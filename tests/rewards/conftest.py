import contextlib
import textwrap

import pytest

from rewards.harness import RunningRouter


@pytest.fixture(scope="session")
def router():
    with contextlib.closing(RunningRouter()) as running:
        yield running


@pytest.fixture
def define(tmp_path, monkeypatch):
    """Writes the module `my_rewards`."""

    def write(source):
        (tmp_path / "my_rewards.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    return write
