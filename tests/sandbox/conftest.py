import pytest


@pytest.fixture(scope="session")
def router():
    # Imported here, so that test_jail.py can run where the support package is absent.
    from support.router import running_router

    with running_router("--workers", "2") as router:
        yield router
