"""The tools `python` and `shell`, which share the episode's sandbox session."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from grpo_api.base import Json
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.sessions import Result, Session, open_session
from grpo_trainer.tools.tool import Answer, LoadedTool, Workplace


def _answer(result: Result, *, shows_status: bool) -> Answer:
    """The output already says so if a limit has stopped the call."""
    output = result.output.rstrip("\n")
    if result.exit_code == 0:
        return Answer(output or "(no output)")
    if result.exit_code and (shows_status or not output):
        output = f"{output}\n[Exit status {result.exit_code}.]".lstrip("\n")
    return Answer(output, "TimedOut" if result.is_timed_out else "Failed")


def opener_of(context: GradingContext) -> Callable[..., AbstractAsyncContextManager[Session]]:
    """`open_session`, at the run's router and with its patience."""
    return partial(
        open_session,
        url=context.sandbox_url,
        token=context.sandbox_token,
        on_wait=context.on_wait,
        max_wait_seconds=context.max_wait_seconds,
    )


def _tool(
    name: str, description: str, parameter: str, meaning: str, trial: str, context: GradingContext
) -> LoadedTool:
    async def call(arguments: Json, workplace: Workplace) -> Answer:
        if not isinstance(source := arguments.get(parameter), str):
            return Answer(
                f"Error: the argument {parameter} is required, and must be a string.", "BadArguments"
            )
        session = await workplace.shared(Session, opener_of(context))
        run = session.run if name == "shell" else session.python
        result = await run(source, timeout_seconds=workplace.timeout_seconds)
        return _answer(result, shows_status=name == "shell")

    parameters = {
        "type": "object",
        "properties": {parameter: {"type": "string", "description": meaning}},
        "required": [parameter],
    }
    return LoadedTool(name, description, parameters, call, label=name, trial={parameter: trial})


python = partial(
    _tool,
    "python",
    "Runs Python code and returns what it prints. Variables are kept between calls.",
    "code",
    "The code to run.",
    "print(6 * 7)",
)
shell = partial(
    _tool,
    "shell",
    "Runs a shell command and returns what it prints. Files are kept between calls.",
    "command",
    "The command to run.",
    "echo 42",
)
