"""A task set whose reward does what the model's reply tells it to."""

import asyncio
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

import verifiers.v1 as vf
from openai import AsyncOpenAI


class Notes(vf.State):
    total: int = 0


class Tally(vf.Toolset[vf.SharedToolsetConfig, Notes]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, amount: int) -> str:
        """Adds to the total."""
        if amount == 13:
            os._exit(1)
        while amount == 14:
            time.sleep(1)
        self.state.total += amount
        return f"The total is {self.state.total}."


class OrderData(vf.TaskData):
    pass


async def _obey(order, argument, runtime):
    match order:
        case "exit":
            sys.exit(3)
        case "crash":
            os._exit(7)
        case "kill-once" if not Path(argument).exists():
            Path(argument).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        case "spin":
            while True:
                pass
        case "freeze":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            ctypes.PyDLL(None).sleep(600)
        case "wait":
            try:
                await asyncio.sleep(600)
            finally:
                Path(argument).touch()
        case "ask":
            async with AsyncOpenAI(base_url=argument, api_key="none", max_retries=0) as client:
                await client.models.list()
        case "judge":
            await vf.Judge().complete("Is it right?")
        case "dump":
            Path(argument).write_text(json.dumps({"pid": os.getpid(), "env": dict(os.environ)}))
        case "raise":
            raise ValueError(argument)
        case "run":
            result = await runtime.run(["bash", "-c", argument], {"GIVEN": "a b"})
            return float(result.stdout) + 10 * float(result.stderr or 0) + 100 * result.exit_code
        case "script":
            result = await runtime.run_uv_script("import sys; print(len(sys.argv[1]))", [argument])
            return float(result.stdout)
        case "pay":
            return float(argument)
    return 1.0


class OrderTask(vf.Task[OrderData, Notes]):
    @vf.reward
    async def obeyed(self, trace, runtime):
        order, _, argument = trace.last_reply.partition(" ")
        return await _obey(order, argument, runtime)

    @vf.reward(weight=0.5)
    async def total(self, trace):
        return trace.state.total

    @vf.metric
    async def steps(self, trace):
        return trace.num_turns

    @vf.stop
    async def is_forbidden(self, response: vf.Response) -> bool:
        if response.message.content == "break the hook":
            raise ValueError("broken")
        return False


class OrderConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig | None = None


class Orders(vf.Taskset[OrderTask, OrderConfig]):
    def load(self):
        return [OrderTask(OrderData(prompt=f"Task {n}.", system_prompt="Obey.")) for n in range(16)]

    @classmethod
    def toolsets(cls, config):
        return [Tally(config.tools)] if config.tools else []


__all__ = ["Orders"]

if __name__ == "__main__":
    Tally.run()
