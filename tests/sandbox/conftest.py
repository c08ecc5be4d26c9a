import pytest

from support.router import running_router


@pytest.fixture(scope="session")
def router():
    with running_router("--workers", "2") as router:
        yield router
