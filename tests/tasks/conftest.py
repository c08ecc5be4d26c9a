"""Plays a task at a real router: with commands in the model's place, or as a whole episode."""

import asyncio

import pytest

from grpo_api.rewards import Reward
from grpo_trainer.data.cells import Row
from grpo_trainer.data.tasks import read_task
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.workflows.end_state.workspace import Workspace
from support.router import TOKEN, running_router


@pytest.fixture(scope="package")
def router():
    """It has one place, so a play that held two sessions would never end."""
    with running_router("--workers", "1", "--sessions", "1", "--session-disk-mib", "80") as running:
        yield running


@pytest.fixture
def work(router):
    def worked(row, *commands, url=router.url, **reward):
        task = read_task(Row(row), Reward(name="end_state", **reward))
        workspace = Workspace(task, GradingContext(1, url, TOKEN, max_wait_seconds=0))

        async def play():
            async with workspace.open() as session:
                for command in commands:
                    await (command(session) if callable(command) else session.run(command))

        asyncio.run(play())
        return workspace.end_state

    return worked
