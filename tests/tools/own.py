"""Tools and rewards as users write them."""

import asyncio
import os
import sys
import threading
from typing import Literal

NEVER = threading.Event()


def multiply(a: int, b: int, base: Literal["ten", "two"] | None = None) -> int:
    """Multiplies two integers.

    Args:
        a: The first.
        b: The second.
        base: Of the result.
    """
    return f"{a * b:b}" if base == "two" else a * b


async def echo(text: str, times: int = 1) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    await asyncio.sleep(0)
    return text * times


def troubled(how: str) -> str:
    """Fails.

    Args:
        how: In which way.
    """
    if how == "hang":
        NEVER.wait()
    if how == "exit":
        sys.exit(3)
    if how == "surrogate":
        return "half \ud83d"
    errors = {"away": ConnectionRefusedError, "slow": TimeoutError}
    raise errors.get(how, ValueError)(f"no {how} with {os.environ.get('SEARCH_API_KEY')}")


def undescribed(a: int) -> int:
    return a


def used_a_tool(completions, **_):
    """As TRL's examples read a completion with tools."""
    return [
        float(
            [turn["role"] for turn in turns] == ["assistant", "tool", "assistant"]
            and turns[0]["tool_calls"][0]["function"]["arguments"] == {"a": 6, "b": 7}
            and (turns[1]["name"], turns[1]["content"]) == ("multiply", "42")
        )
        for turns in completions
    ]


def accuracy(completions, **_):
    """As open-r1's rewards read a completion."""
    return [float("42" in turns[0]["content"]) for turns in completions]
