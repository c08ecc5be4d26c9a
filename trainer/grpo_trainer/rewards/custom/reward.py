"""Marks a batch with a user's function. A completion on which it fails costs only itself."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo_api.errors import Outage
from grpo_api.rewards import Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.custom.arguments import Arguments, check_parameters, name_of
from grpo_trainer.rewards.custom.function import Function
from grpo_trainer.rewards.custom.process import FunctionProcess
from grpo_trainer.rewards.custom.protocol import Failure, Reply, Signature
from grpo_trainer.rewards.samples import Mark, Sample

EVENTS = ("reward_errors", "reward_timeouts")

# The GPUs wait while the completions at fault are looked for.
_SEARCH_SECONDS = 300
# A group that is stopped too soon loses nothing, since each of its completions is then tried by itself.
_PATIENCE_FOR_SUSPECT_GROUPS = 0.1


class CustomReward:
    def __init__(
        self,
        reward: Reward,
        loaded: Signature | Failure,
        process: FunctionProcess,
        on_progress: Callable[[], None],
    ) -> None:
        if isinstance(loaded, Failure):
            error = Outage if loaded.kind == "outage" else RewardError
            raise error(
                f"{name_of(reward)} {loaded.summary}. The function and all that its module imports must be "
                "in the image, in the reward's configMap or on PYTHONPATH."
            )
        check_parameters(reward, loaded)
        self._reward, self._signature = reward, loaded
        self._function = Function(reward, process, on_progress)

    async def mark(self, samples: Sequence[Sample], extra: Mapping[str, Any]) -> list[Mark]:
        """Returns a mark for each sample. `extra` has the trainer's state and its two loggers."""
        batch = _Batch(
            self._reward, self._function, Arguments.of(self._reward, self._signature, samples, extra)
        )
        await batch.mark()
        batch.log_to(extra)
        return [batch.marks[at] for at in range(len(samples))]


class _Batch:
    """Tries the whole batch, then its groups, then the completions of each group that failed."""

    def __init__(self, reward: Reward, function: Function, arguments: Arguments) -> None:
        self._reward, self._function, self._arguments = reward, function, arguments
        self._everything = list(range(arguments.call.size))
        self._replies: list[tuple[list[int], Reply]] = []
        self._seconds_lost = 0.0
        self.marks: dict[int, Mark] = {}

    async def mark(self) -> None:
        failure = await self._try(self._everything)
        if failure is None:
            return
        if len(self._everything) == 1:
            self.marks[0] = self._failed(failure)
            return
        self._seconds_lost = 0
        groups = defaultdict(list)
        for at, sample in enumerate(self._arguments.samples):
            groups[sample.group].append(at)
        patience = _PATIENCE_FOR_SUSPECT_GROUPS if failure.kind == "timeout" else 1
        if failure.kind == "timeout" and len(groups) > 1:
            await self._learn_pace(next(iter(groups.values())))
        suspects = [
            group
            for group in groups.values()
            if len(group) in (1, len(self._everything))
            or self._has_given_up
            or await self._try(group, patience)
        ]
        for group in suspects:
            await self._mark_suspects(group)
        for at in self._everything:
            # Not tried by itself, so not shown to be at fault.
            self.marks.setdefault(at, self._failed(failure, leaves_group=True))

    @property
    def _has_given_up(self) -> bool:
        return self._seconds_lost > _SEARCH_SECONDS

    async def _learn_pace(self, group: list[int]) -> None:
        """Times single completions, or a function that is only slow would pass every group's deadline."""
        for at in group:
            if (await self._function.call(self._arguments.at([at]))).has_failure:
                break

    async def _mark_suspects(self, group: list[int]) -> None:
        sound, earlier_replies = [], len(self._replies)
        for at in group:
            if self._has_given_up:
                break
            if failure := await self._try([at]):
                self.marks[at] = self._failed(failure)
            else:
                sound.append(at)
        # Together once more, since a function may compare the completions of a group.
        if len(sound) > 1 and await self._try(sound) is None:
            del self._replies[earlier_replies:-1]

    async def _try(self, positions: list[int], patience: float = 1) -> Failure | None:
        """Marks these completions, unless the call fails."""
        began = time.monotonic()
        reply = await self._function.call(self._arguments.at(positions), patience=patience)
        if isinstance(reply.values, Failure):
            self._seconds_lost += time.monotonic() - began
            return reply.values
        self._replies.append((positions, reply))
        for at, value in zip(positions, reply.values, strict=True):
            self.marks[at] = self._failed(value) if isinstance(value, Failure) else Mark(value)
        return None

    def _failed(self, failure: Failure, *, leaves_group: bool = False) -> Mark:
        event = {"outage": "outages", "timeout": "reward_timeouts"}.get(failure.kind, "reward_errors")
        detail = f"{name_of(self._reward)} {failure.summary}.\n{failure.traceback}".rstrip()
        return Mark(None, event, leaves_group or failure.kind == "outage", detail)

    def log_to(self, loggers: Mapping[str, Any]) -> None:
        """Passes on what the calls that count have logged. A column keeps a value for each completion."""
        columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(self._everything))
        for positions, reply in self._replies:
            if "log_metric" in loggers:
                for name, value in reply.metrics:
                    loggers["log_metric"](name, value)
            for name, values in reply.extra_columns.items():
                for at, value in zip(positions, values, strict=False):
                    columns[name][at] = value
        for name, values in columns.items():
            loggers["log_extra"](name, values)
