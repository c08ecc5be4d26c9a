"""Plays a task at a real router, with commands in the model's place."""

import asyncio

from grpo_api.rewards import Reward
from grpo_trainer.data.cells import Row
from grpo_trainer.data.tasks import read_task
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.workflows.end_state.workspace import Workspace
from support.router import TOKEN


def worked(row, *commands, url, token=TOKEN, **reward):
    task = read_task(Row(row), Reward(name="end_state", **reward))
    workspace = Workspace(task, GradingContext(1, url, token, max_wait_seconds=0))

    async def play():
        async with workspace.open() as session:
            for command in commands:
                await (command(session) if callable(command) else session.run(command))

    asyncio.run(play())
    return workspace.end_state
