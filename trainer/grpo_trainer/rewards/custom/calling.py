"""Calls a user's function and reads what it returns. This runs in the process of users' functions."""

import asyncio
import inspect
import json
import math
import pkgutil
import random
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property
from typing import Any

from grpo_trainer.rewards.custom.exceptions import failure_of
from grpo_trainer.rewards.custom.protocol import Call, Failure, Reply, Signature
from grpo_trainer.rewards.custom.watching import Watcher
from grpo_trainer.runtime.event_loop import BackgroundLoop

_ANYTHING_RAISED = (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError)
_COROUTINES_AT_ONCE = 64


class _Log:
    """Keeps what a function logs as plain data, so that the trainer need not import its classes."""

    def __init__(self) -> None:
        self.metrics: list[tuple[str, float]] = []
        self.extra_columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((str(name), float(value)))

    def log_extra(self, column: str, values: list[Any]) -> None:
        text = json.dumps(list(values), default=_plain, skipkeys=True)
        self.extra_columns.setdefault(str(column), []).extend(json.loads(text))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _number(value: Any) -> float:
    """Infinite for anything that is no number, such as text."""
    try:
        return math.fsum([value])
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return math.inf


def _value(returned: Any, call: Call, log: _Log) -> float | Failure | None:
    if isinstance(returned, Failure):
        return returned
    score = returned
    if isinstance(returned, Mapping) and "score" in returned:  # as verl's functions may answer
        score = returned["score"]
        for key, value in returned.items():
            if key != "score" and math.isfinite(_number(value)):
                log.log_metric(f"{call.function.rpartition(':')[2]}/{key}", value)
    number = math.nan if score is None else _number(score)
    if math.isinf(number):
        return Failure("error", f"returned {returned!r:.60}, where a finite number or None belongs")
    return None if math.isnan(number) else number


def _seed_libraries(seed: int) -> None:
    """So that a seeded run repeats, and resumes exactly, though a function draws random numbers."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


async def _settled(results: list[Any]) -> list[Any]:
    """Awaits side by side those that are awaitable."""
    slots = asyncio.Semaphore(_COROUTINES_AT_ONCE)

    async def settle(result: Any) -> Any:
        try:
            async with slots:
                return await result if isinstance(result, Awaitable) else result
        except _ANYTHING_RAISED as error:
            return failure_of(error)

    return await asyncio.gather(*map(settle, results))


class Functions:
    """Imports users' functions and calls them."""

    def __init__(self) -> None:
        self._loaded: dict[str, Callable[..., Any]] = {}

    @cached_property
    def _loop(self) -> BackgroundLoop:
        return BackgroundLoop()

    def load(self, name: str) -> Signature | Failure:
        try:
            function = pkgutil.resolve_name(name)
        except _ANYTHING_RAISED as error:
            return failure_of(error, "cannot be imported:")
        if not callable(function) or inspect.isclass(function):
            return Failure("error", "is not a function or a callable object")
        self._loaded[name] = function
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        return Signature(
            parameters=tuple(each.name for each in named),
            required=tuple(each.name for each in named if each.default is each.empty),
            takes_any_keyword=any(each.kind is each.VAR_KEYWORD for each in parameters),
        )

    def call(self, call: Call) -> Reply:
        began, log, watcher = time.monotonic(), _Log(), Watcher()
        lists = watcher.watch(call.lists) if call.watches_messages else call.lists
        shared = call.shared | {name: getattr(log, name) for name in call.loggers}
        values: list[float | Failure | None] | Failure
        try:
            if call.seed is not None:
                _seed_libraries(call.seed)
            if call.is_one_at_a_time:
                each = [{name: items[at] for name, items in lists.items()} for at in range(call.size)]
                returned = self._results(call.function, each)
            else:
                (returned,) = self._results(call.function, [lists | shared])
            values = self._values(returned, call, log)
        except _ANYTHING_RAISED as error:
            values = failure_of(error)
        sys.stdout.flush()
        return Reply(values, log.metrics, log.extra_columns, watcher.reading, time.monotonic() - began)

    def _results(self, name: str, calls: list[dict[str, Any]]) -> list[Any]:
        results = []
        for arguments in calls:
            try:
                results.append(self._loaded[name](**arguments))
            except _ANYTHING_RAISED as error:
                results.append(failure_of(error))
        return self._loop.wait(_settled(results)) if any(map(inspect.isawaitable, results)) else results

    def _values(self, returned: Any, call: Call, log: _Log) -> list[float | Failure | None] | Failure:
        if isinstance(returned, Failure):
            return returned
        items = returned.tolist() if hasattr(returned, "tolist") else returned
        if isinstance(items, list | tuple) and len(items) == call.size:
            return [_value(item, call, log) for item in items]
        got = f"{len(items)} values" if isinstance(items, list | tuple) else f"{returned!r:.60}"
        return Failure("error", f"returned {got}, where a list with a number for each completion belongs")
