"""Runs a task's tests in a session that is ready for them, and reads their verdict."""

import json
import posixpath

from grpo_trainer.core.episode import EndState
from grpo_trainer.data.tasks import HiddenTests, Script
from grpo_trainer.sessions import Result
from grpo_trainer.tools.toolbox import shortened
from grpo_trainer.workflows.end_state.chores import on_paths, overwrite
from grpo_trainer.workflows.end_state.task_session import TaskSession, exports

_MAX_OUTPUT_CHARS = 4000
_MAX_REWARD_BYTES = 64 * 1024


def reward_in(content: bytes) -> float:
    """Reads a number, or a JSON object with one value or with the key `reward`. Raises ValueError."""
    if len(content) > _MAX_REWARD_BYTES:
        raise ValueError(f"has more than {_MAX_REWARD_BYTES:,} bytes")
    text = content.decode(errors="replace").strip()
    try:
        value = json.loads(text) if text.startswith("{") else float(text)
    except (ValueError, RecursionError):
        raise ValueError(f"holds {text!r:.60}, and no number") from None
    if isinstance(value, dict):
        if "reward" not in value and len(value) != 1:
            raise ValueError(f"has {len(value)} values, and none is called `reward`")
        value = value.get("reward", next(iter(value.values())))
    # Breaking the tests earns 0, so nothing may earn less.
    if not (isinstance(value, int | float) and 0 <= value <= 1):
        raise ValueError(f"holds {value!r:.60}, and no number from 0 to 1")
    return float(value)


async def run_script(session: TaskSession, script: Script) -> Result:
    return await session.run(exports(script.env) + script.command, script.timeout_seconds)


async def place_tests(session: TaskSession, tests: HiddenTests) -> None:
    await overwrite(session, tests.files, [*tests.clear, *tests.reward_file])
    await on_paths(session, 'mkdir -p "$@"', set(map(posixpath.dirname, tests.reward_file)))


async def run_tests(session: TaskSession, tests: HiddenTests) -> EndState:
    result = await run_script(session, tests)
    output = shortened(result.output, _MAX_OUTPUT_CHARS)
    if result.is_timed_out:
        return EndState(None, f"The tests did not end in {tests.timeout_seconds:g} s.", output)
    if result.exit_code is None:
        return EndState(None, "A limit of the session stopped the tests.", output)
    if not tests.reward_file:
        return EndState(float(result.exit_code == 0), f"The exit status was {result.exit_code}.", output)
    for path in tests.reward_file:
        try:
            value = reward_in(await session.read(path))
        except FileNotFoundError:
            continue
        except OSError as error:
            return EndState(None, f"{path} cannot be read: {error.strerror}.", output)
        except ValueError as error:
            return EndState(None, f"{path} {error}.", output)
        return EndState(value, f"{path} holds {value:g}.", output)
    return EndState(None, f"The tests wrote no {' or '.join(tests.reward_file)}.", output)
