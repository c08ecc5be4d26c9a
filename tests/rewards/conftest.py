import contextlib

import pytest

from rewards.harness import RunningRouter


@pytest.fixture(scope="session")
def router():
    with contextlib.closing(RunningRouter()) as running:
        yield running
