"""A user's typed function as a tool, described as TRL describes it."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call
from transformers.utils import get_json_schema

from grpo_api.base import Json
from grpo_api.errors import Outage
from grpo_api.redaction import redacted
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes.errors import error_summary, error_verdict
from grpo_trainer.episodes.importing import import_function
from grpo_trainer.tools.tool import Answer, LoadedTool, Workplace, timed_out


async def _result(function: Callable[..., Any], arguments: Json) -> Answer:
    try:
        # Calling an async function only makes its coroutine, so the thread costs it little.
        result = await asyncio.to_thread(function, **arguments)
        return Answer(str(await result if inspect.isawaitable(result) else result))
    except (Exception, SystemExit) as error:
        if error_verdict(error).blame == "service":
            raise Outage(f"The tool {function.__name__} met an outage: {error_summary(error)}") from error
        return Answer(f"Error: {type(error).__name__}: {redacted(str(error))}", "Failed")


def _reader_of(function: Callable[..., Any]) -> Callable[..., Json]:
    """Makes a function that takes the same keywords, and gives them back in the types of their hints."""

    @wraps(function)
    def same(**arguments: Any) -> Json:
        return arguments

    return validate_call(config=ConfigDict(arbitrary_types_allowed=True))(same)


async def _call(
    function: Callable[..., Any], read: Callable[..., Json], arguments: Json, workplace: Workplace
) -> Answer:
    try:
        arguments = read(**arguments)
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return Answer(f"Error: {'; '.join(faults)}.", "BadArguments")
    try:
        async with asyncio.timeout(workplace.timeout_seconds):
            return await _result(function, arguments)
    except TimeoutError:
        return timed_out(workplace)


def load_function(importable: str, field: str) -> LoadedTool:
    """Raises RunFailure if it cannot be imported, or described to the model."""
    who = f"{field}.function: {importable}"
    function = import_function(importable, who, "tool")
    if not inspect.isroutine(function):
        raise RunFailure("InvalidSpec", f"{who} is no function. Name a function, or a method of an object.")
    try:
        described, read = get_json_schema(function)["function"], _reader_of(function)
    except Exception as error:  # its own exceptions have no common base, and hints can fail to resolve
        raise RunFailure(
            "InvalidSpec",
            f"{who} cannot be described to the model: {error}. Give each parameter a type hint, and a line "
            "under `Args:` in the docstring.",
        ) from error
    name, call = described["name"], partial(_call, function, read)
    return LoadedTool(name, described["description"], described["parameters"], call, label=name)
