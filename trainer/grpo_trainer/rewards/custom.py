"""Users' own reward functions, called as TRL calls them."""

import asyncio
import inspect
import math
import pkgutil
import traceback
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from grpo_api.rewards import Reward
from grpo_trainer.rewards.samples import Mark, RewardError, Sample

_NOT_PASSED_AS_COLUMNS = {"prompt", "completion", "prompts", "completions", "completion_ids"}


class CustomReward:
    """A user's function. `wait` runs a coroutine to its end, on one loop for the life of the run."""

    def __init__(self, reward: Reward, wait: Callable[[Awaitable[Any]], Any]) -> None:
        self._who = f"reward {reward.label} ({reward.function})"
        self._wait = wait
        try:
            self._function = pkgutil.resolve_name(reward.function or "")
        except (Exception, SystemExit) as error:
            raise RewardError(
                f"{self._who} cannot be imported: {_describe(error)}. The module and all that it imports "
                "must be in the image, in the reward's configMap or on PYTHONPATH."
            ) from error
        if not callable(self._function) or inspect.isclass(self._function):
            raise RewardError(f"{self._who} is not a function. Name a function or a callable object.")

    def mark(self, samples: Sequence[Sample], extra: Mapping[str, Any]) -> list[Mark]:
        columns = {name for sample in samples for name in sample.row} - _NOT_PASSED_AS_COLUMNS
        arguments = {
            **{name: [sample.row.get(name) for sample in samples] for name in sorted(columns)},
            **extra,
            "prompts": [[dict(message) for message in sample.prompt] for sample in samples],
            "completions": [[{"role": "assistant", "content": sample.completion}] for sample in samples],
            "completion_ids": [list(sample.completion_ids) for sample in samples],
        }
        self._check_signature(arguments)
        try:
            result = self._function(**arguments)
            if inspect.isawaitable(result):
                result = self._wait(result)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise RewardError(
                f"{self._who} raised {_describe(error)}. Mend the function; it may return None for a "
                "completion that it cannot judge."
            ) from error
        return [self._read(value, index) for index, value in enumerate(self._values(result, len(samples)))]

    def _check_signature(self, arguments: Mapping[str, Any]) -> None:
        try:
            inspect.signature(self._function).bind(**arguments)
        except TypeError as error:
            raise RewardError(
                f"{self._who} cannot be called: {error}. It is given the keywords "
                f"{', '.join(sorted(arguments))}; name those that it needs and end with **kwargs."
            ) from None

    def _values(self, result: Any, expected: int) -> list[Any]:
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple):
            got = f"{type(result).__name__} {result!r:.60}"
        elif len(values) != expected:
            got = f"{len(values)} values"
        else:
            return list(values)
        raise RewardError(
            f"{self._who} returned {got} for {expected} completions. "
            "Return a list with a number or None for each."
        )

    def _read(self, value: Any, index: int) -> Mark:
        try:
            number = math.nan if value is None else math.fsum([value])
        except (TypeError, ValueError, OverflowError, RuntimeError):
            number = math.inf
        if math.isinf(number):
            raise RewardError(f"{self._who} returned {value!r:.60}. Return a finite number or None.", index)
        return Mark(None if math.isnan(number) else number)


def _describe(error: BaseException) -> str:
    """The error, and the innermost line that is neither ours nor the import system's."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith("<")
        and frame.filename != __file__
        and frame.name not in ("resolve_name", "import_module")
    ]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"
