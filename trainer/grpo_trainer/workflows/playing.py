"""One episode of a workflow."""

import asyncio
import contextlib
import copy
import inspect
import math
import pkgutil
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import openai

from grpo_api.episodes import RewardedEnding, Workflow
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Blame, Trajectory, Verdict
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.metrics import OWN_NAMES
from grpo_trainer.episodes.play import Job, Try, described
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.runtime.background import BackgroundExecutor
from grpo_trainer.workflows import Outcome, Task, built_in
from grpo_trainer.workflows.endpoint import Endpoint
from grpo_trainer.workflows.tasks import Grading, LiveCaller, LiveTask, Services

Function = Callable[[Task], Awaitable[Any]]
_MAX_METRICS = 32


def function_of(workflow: Workflow, system_prompt: str | None) -> Function:
    if workflow.name != "custom":
        given = workflow.model_dump(by_alias=False, exclude_none=True) | {"system_prompt": system_prompt}
        function = getattr(built_in, workflow.name)
        return partial(
            function, **{k: v for k, v in given.items() if k in inspect.signature(function).parameters}
        )
    who, options = f"spec.workflow.function: {workflow.function}", workflow.options or {}
    try:
        function = pkgutil.resolve_name(workflow.function or "")
    except (Exception, SystemExit) as error:
        raise RunFailure(
            "InvalidSpec",
            f"{who} cannot be imported: {described(error)}. The module and all that it imports must be in "
            "the image, in the workflow's configMap or on PYTHONPATH.",
        ) from error
    if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
        raise RunFailure(
            "InvalidSpec", f"{who} is not an async function. Write it as `async def name(task)`."
        )
    try:
        inspect.signature(function).bind(None, **options)
    except TypeError as error:
        raise RunFailure(
            "InvalidSpec",
            f"{who} cannot be called: {error}. It gets the task, and the keywords in options.",
        ) from None
    return lambda task: function(task, **copy.deepcopy(options))


def _number(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := math.fsum([value])):
            return number
    raise ValueError(f"the workflow returned {value!r:.60} where a finite number belongs")


def _reward(trajectory: Trajectory, value: Any) -> None:
    if value is None:
        return
    if trajectory.flaw == "no_value" or isinstance(value, list | tuple):
        trajectory.flaw = None  # the workflow has said what that reply is worth
    if not isinstance(value, list | tuple):
        trajectory.reward = _number(value)
        return
    if len(value) != len(trajectory.steps):
        raise ValueError(
            f"the workflow returned {len(value)} rewards for the {len(trajectory.steps)} steps of a "
            f"{trajectory.role}; give one for each step, or one number"
        )
    for step, each in zip(trajectory.steps, value, strict=True):
        step.reward = _number(each)
    trajectory.reward = math.fsum(map(_number, value))


def _verdict(result: Any, task: LiveTask, success_reward: float) -> Verdict:
    """Also puts the rewards into the trajectories."""
    blame: Blame = "task" if task.is_beyond_judging else "model"
    if result is None:
        return Verdict("Done", error="The workflow returned None in place of a reward.", blame=blame)
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    if isinstance(outcome.rewards, Mapping):
        for caller, value in outcome.rewards.items():
            if not isinstance(caller, LiveCaller):
                raise TypeError(
                    f"rewards are keyed by the task or a task.trajectory(role), not by {caller!r:.60}"
                )
            _reward(caller.line.trajectory, value)
    else:
        for line in task.lines:
            _reward(line.trajectory, outcome.rewards)
    rewarded = [t for t in (line.trajectory for line in task.lines) if t.steps and t.reward is not None]
    if not rewarded:
        error = "The workflow rewarded no trajectory that had called the model."
        return Verdict("Done", error=error, blame=blame)
    if outcome.ending not in (None, *(endings := get_args(RewardedEnding))):
        raise ValueError(f"the ending of an Outcome is one of {', '.join(endings)}")
    if len(outcome.metrics) > _MAX_METRICS:
        raise ValueError(f"an Outcome can have {_MAX_METRICS} metrics")
    if taken := min(OWN_NAMES.intersection(outcome.metrics), default=None):
        raise ValueError(f"the metric {taken} is reported for every episode; give yours another name")
    is_cut = any(step.is_cut for trajectory in rewarded for step in trajectory.steps)
    last = [t for t in (line.trajectory for line in task.lines) if t.flaw or t in rewarded][-1]
    has_earned_it = not last.flaw and (last.reward or 0) >= success_reward
    return Verdict(
        outcome.ending or ("ReplyTooLong" if is_cut else "Done"),
        has_earned_it if outcome.is_success is None else bool(outcome.is_success),
        {**{str(name)[:64]: _number(value) for name, value in outcome.metrics.items()}, **task.graded},
    )


@dataclass(frozen=True)
class Player:
    workflow: Workflow
    function: Function
    services: Services

    async def _play(self, prompts: Prompts, index: int, attempt: Try) -> Verdict:
        loop, this = asyncio.get_running_loop(), asyncio.current_task()
        assert this
        loop.set_default_executor(BackgroundExecutor())

        def cancel() -> None:
            with contextlib.suppress(RuntimeError):  # it has ended
                loop.call_soon_threadsafe(this.cancel)

        attempt.on_stop(cancel)
        # No proxy may see the key, and loading certificates would take most of a short episode.
        async with openai.DefaultAsyncHttpxClient(trust_env=False, verify=False) as http:
            row, place = prompts.rows[index], prompts.rows.place(index)
            task = LiveTask(self.services, attempt, row, prompts.prompt(index), place, http)
            try:
                result = await self.function(task)
            except Exception as error:
                if any(line.has_overflowed for line in task.lines):  # another try would do the same
                    return Verdict("PromptTooLong", error=described(error))
                if task.is_beyond_judging:  # as when it adds to the None that it got
                    return Verdict("Error", error=described(error), blame="task")
                raise
        return _verdict(result, task, self.workflow.success_reward)

    def job(self, prompts: Prompts, index: int) -> Job:
        tag = (self.workflow.function or self.workflow.name).rpartition(":")[2]
        return Job(
            prompts.rows.place(index), tag, lambda attempt: asyncio.run(self._play(prompts, index, attempt))
        )


@contextlib.contextmanager
def player_of(
    spec: GRPORunSpec, chat: Chat, context: GradingContext, system_prompt: str | None
) -> Iterator[Player]:
    assert spec.workflow
    function = function_of(spec.workflow, system_prompt)
    local = [reward for reward in spec.rewards if not reward.runs_code]
    sandboxed = [reward for reward in spec.rewards if reward.runs_code]
    with (
        Grader(local, context) as here,
        Grader(sandboxed, context) as there,
        Endpoint(chat, spec.max_prompt_tokens, context.max_completion_tokens) as endpoint,
    ):
        services = Services(endpoint, chat, Grading(local, here), Grading(sandboxed, there))
        yield Player(spec.workflow, function, services)
