import pytest

from grpo_trainer.benchmarks.marking import Graders
from support.router import TOKEN, running_router


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model


@pytest.fixture(scope="session")
def sandbox():
    with running_router() as router:
        yield Graders(router.url, TOKEN)
