"""A real router, and a way to play tasks there."""

from functools import partial

import pytest

from support.router import running_router
from tasks.playing import worked


@pytest.fixture(scope="package")
def router():
    """It has one place, so a play that held two sessions would never end."""
    with running_router("--workers", "1", "--sessions", "1", "--session-disk-mib", "80") as running:
        yield running


@pytest.fixture
def work(router):
    return partial(worked, url=router.url)
