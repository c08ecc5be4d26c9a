"""Loads a workflow, and plays its episodes."""

import asyncio
import contextlib
import copy
import inspect
import os
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from grpo_api.episodes import Workflow
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Verdict
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.errors import error_summary
from grpo_trainer.episodes.importing import import_function
from grpo_trainer.episodes.play import Job, LiveEpisode
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.runtime.background import BackgroundExecutor
from grpo_trainer.tools.toolbox import Toolbox, load_toolbox
from grpo_trainer.workflows import Task, built_in
from grpo_trainer.workflows.client import http_client
from grpo_trainer.workflows.endpoint import Endpoint
from grpo_trainer.workflows.outcomes import verdict_of
from grpo_trainer.workflows.tasks import Grading, LiveTask, Services
from grpo_trainer.workflows.tool_loop import require_usable, use_tools

Function = Callable[[Task], Awaitable[Any]]


def function_of(workflow: Workflow, system_prompt: str | None) -> Function:
    """Loads the workflow's function and binds its options. Raises RunFailure if it cannot be called."""
    if workflow.name != "custom":
        settings = workflow.model_dump(by_alias=False, exclude_none=True) | {"system_prompt": system_prompt}
        function = getattr(built_in, workflow.name)
        return partial(
            function, **{k: v for k, v in settings.items() if k in inspect.signature(function).parameters}
        )
    # The OpenAI Agents SDK would upload every prompt and reply.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    who, options = f"spec.workflow.function: {workflow.function}", workflow.options or {}
    function = import_function(workflow.function or "", who, "workflow")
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


def shares_loop(workflow: Workflow) -> bool:
    """Tells whether its episodes share an event loop. The built-in workflows are known not to block."""
    if workflow.concurrency is None:
        return workflow.name != "custom"
    return workflow.concurrency == "SharedLoop"


def play_on_own_loop(play: Callable[[LiveEpisode], Awaitable[Verdict]], episode: LiveEpisode) -> Verdict:
    async def play_until_stopped() -> Verdict:
        loop, this = asyncio.get_running_loop(), asyncio.current_task()
        assert this
        loop.set_default_executor(BackgroundExecutor())

        def cancel() -> None:
            with contextlib.suppress(RuntimeError):  # it has ended
                loop.call_soon_threadsafe(this.cancel)

        episode.on_stop(cancel)
        return await play(episode)

    return asyncio.run(play_until_stopped())


@dataclass(frozen=True)
class Player:
    """A player makes the jobs that play a workflow on rows of a data set."""

    function: Function
    services: Services
    tag: str
    shares_loop: bool
    success_reward: float

    async def _play(self, prompts: Prompts, index: int, episode: LiveEpisode) -> Verdict:
        async with http_client(self.services.endpoint) as http:
            row, place = prompts.rows[index], prompts.rows.place(index)
            task = LiveTask(self.services, episode, row, prompts.prompt(index), place, http)
            try:
                result = await self.function(task)
            except Exception as error:
                if any(each.has_overflowed for each in task.conversations):  # another try would do the same
                    return Verdict("PromptTooLong", error=error_summary(error))
                if task.is_row_ungradable:  # as when it adds to the None that it got
                    return Verdict("Error", error=error_summary(error), blame="task")
                raise
        return verdict_of(result, task, self.success_reward)

    def job(self, prompts: Prompts, index: int) -> Job:
        play = partial(self._play, prompts, index)
        on_shared_loop = play if self.shares_loop else None
        return Job(prompts.rows.place(index), self.tag, partial(play_on_own_loop, play), on_shared_loop)


@contextlib.contextmanager
def _services(spec: GRPORunSpec, chat: Chat, context: GradingContext) -> Iterator[Services]:
    local = [reward for reward in spec.rewards if not reward.needs_service and reward.name != "end_state"]
    sandboxed = [reward for reward in spec.rewards if reward.needs_service]
    with (
        Grader(local, context) as local_grader,
        Grader(sandboxed, context) as sandbox_grader,
        Endpoint(chat, spec.max_turn_prompt_tokens, context.max_completion_tokens) as endpoint,
    ):
        gradings = Grading(local, local_grader), Grading(sandboxed, sandbox_grader)
        yield Services(endpoint, chat, *gradings, spec.end_state, context)


@contextlib.contextmanager
def player_with(spec: GRPORunSpec, toolbox: Toolbox, chat: Chat, context: GradingContext) -> Iterator[Player]:
    require_usable(toolbox, chat)
    function: Any = partial(use_tools, toolbox, spec.rewards)
    may_block = any(tool.name == "custom" for tool in spec.all_tools)
    with _services(spec, chat, context) as services:
        yield Player(function, services, "tools", not may_block, spec.tool_use.success_reward)


@contextlib.contextmanager
def player_of(
    spec: GRPORunSpec, chat: Chat, context: GradingContext, system_prompt: str | None
) -> Iterator[Player]:
    """For a run with one source, which has a workflow or tools."""
    if (workflow := spec.workflow) is None:
        with player_with(spec, load_toolbox(spec, context), chat, context) as player:
            yield player
        return
    function = function_of(workflow, system_prompt)
    tag = (workflow.function or workflow.name).rpartition(":")[2]
    with _services(spec, chat, context) as services:
        yield Player(function, services, tag, shares_loop(workflow), workflow.success_reward)
