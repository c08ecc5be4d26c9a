"""Environments on OpenEnv's own server, each under a path. It runs in .venv-openenv, and prints its port."""

import asyncio
import os
import runpy
import socket
import sys
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastapi.responses import Response
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    CallToolAction,
    CallToolObservation,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_app,
)
from pydantic import Field, field_validator


class Say(Action):
    text: str = Field(description="What to say.")
    is_loud: bool = False

    @field_validator("text")
    @classmethod
    def is_polite(cls, text):
        if text == "rude":
            raise ValueError("be polite")
        return text


class Heard(Observation):
    heard: str
    count: int = 0


class Parrot(Environment):
    """As by default, it admits one client."""

    state = State()

    def reset(self, seed=None, episode_id=None, greeting="Hello"):
        self.count = 0
        return Heard(heard=f"{greeting.strip()} {seed}", metadata={"solution": "bye"})

    def step(self, action, timeout_s=None):
        if action.text == "illegal":
            raise ValueError("that move is illegal")
        if action.text == "pull the plug":
            os._exit(1)
        self.count += 1
        reward = {"bye": 1, "enough": 0.5}.get(action.text)
        return Heard(heard=action.text, count=self.count, reward=reward, done=bool(reward))


class Move(Action):
    kind: Literal["push", "pull"]
    force: int = Field(1, le=3)


class Place(Observation):
    at: int
    success: bool = False


class Cart(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None):
        self.at = 0
        return Place(at=0)

    def step(self, action, timeout_s=None):
        self.at += action.force if action.kind == "push" else -action.force
        return Place(at=self.at, reward=-1, done=self.at == 2, success=self.at == 2)


class Safe(MCPEnvironment):
    state = State()

    def __init__(self):
        tools, self.is_open = FastMCP("safe"), False

        @tools.tool
        def dial(code: int) -> str:
            """Tries a code."""
            self.is_open = code == 7
            return "It opens." if self.is_open else "It stays shut."

        super().__init__(tools)

    def reset(self, seed=None, episode_id=None):
        return Observation(metadata={"task": "Open the safe."})

    def _step_impl(self, action, timeout_s=None):
        raise TypeError("it takes only calls")

    async def step_async(self, action, timeout_s=None):
        observation = await super().step_async(action)
        observation.reward, observation.done = float(self.is_open), self.is_open
        return observation


def guarded(app, token):
    """Stands where a hosted server has a proxy."""

    async def check(scope, receive, send):
        is_let_in = (b"authorization", f"Bearer {token}".encode()) in scope["headers"]
        await (app if is_let_in else Response(status_code=401))(scope, receive, send)

    return check


if __name__ == "__main__":
    root = FastAPI()
    root.mount("/parrot", create_app(Parrot, Say, Heard))
    root.mount("/cart", create_app(Cart, Move, Place))
    root.mount("/safe", create_app(Safe, CallToolAction, CallToolObservation))
    root.mount("/guarded", guarded(create_app(Parrot, Say, Heard), sys.argv[2]))
    root.mount("/guessing", runpy.run_path(Path(__file__).parents[2] / "examples/openenv/server.py")["app"])
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print(listener.getsockname()[1], flush=True)
    asyncio.run(uvicorn.Server(uvicorn.Config(root, log_level="critical")).serve([listener]))
