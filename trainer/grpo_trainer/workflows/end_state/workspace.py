"""One play of a task, from its set-up to its tests. It holds one session at a time.

What fails before the model has acted is the task's fault, and raises `BrokenTask`. What fails on the model's
work earns 0. An outage is neither, and passes through.
"""

import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from grpo_trainer.core.episode import EndState
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.tasks import Script, TaskRow
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.playing_now import waiting
from grpo_trainer.sessions import Result
from grpo_trainer.tools.sandboxed import opener_of
from grpo_trainer.tools.toolbox import shortened
from grpo_trainer.workflows.end_state.carrying import Parcel, collect, deliver, survey
from grpo_trainer.workflows.end_state.chores import (
    ChoreFailed,
    chore,
    ending_of,
    on_paths,
    overwrite,
    write_files,
)
from grpo_trainer.workflows.end_state.scope import Scope, scope_of
from grpo_trainer.workflows.end_state.scoring import place_tests, run_script, run_tests
from grpo_trainer.workflows.end_state.task_session import TaskSession

_MAX_CAUSE_CHARS = 500
_TESTING = "Episodes run the tests of their tasks."


class BrokenTask(RewardError):
    """No episode of the task could have been graded, whatever the model did."""


@dataclass(frozen=True)
class _Verdict:
    state: EndState
    is_unconfirmed: bool = False
    """Whether a new session has given less than the episode's own."""


_Start = tuple[Scope, bytes | None]
"""What is compared, and its listing before the model's work."""
_Leave = Callable[[], Awaitable[None]]
"""Closes the episode's session, which must come before another is opened."""
_Judge = Callable[[TaskSession, _Leave], Awaitable[_Verdict]]


@contextmanager
def _as_the_tasks_fault(what: str) -> Iterator[None]:
    try:
        yield
    except (ChoreFailed, OSError) as error:
        raise BrokenTask(f"{what}: {error}") from None


def _spoiled(what: str, error: Exception) -> EndState:
    return EndState(None, f"{what}: {shortened(str(error), _MAX_CAUSE_CHARS)}")


def _lower(in_place: EndState, anew: EndState) -> _Verdict:
    if anew.reward >= in_place.reward:
        return _Verdict(in_place)
    claim = f"In the episode's session the tests gave {in_place.reward:g}, and in a new one less."
    return _Verdict(replace(anew, summary=f"{claim} {anew.summary}"), is_unconfirmed=True)


async def _set_up(session: TaskSession, task: TaskRow) -> None:
    files = [*task.files, *task.setup.files]
    with _as_the_tasks_fault("The task's files cannot be written"):
        await write_files(session, files)
        # Python and make would miss an edit that comes within the same second.
        await on_paths(session, 'touch -t 200001010000 "$@" || true', (file.path for file in files))
    if task.setup.command and (result := await run_script(session, task.setup)).exit_code != 0:
        status = f" with status {result.exit_code}" if result.exit_code else ""
        raise BrokenTask(f"The task's setup failed{status}: {ending_of(result.output)}")


async def _apply_solution(session: TaskSession, solution: Script) -> Result | None:
    """Returns the result of its command, if it has one."""
    with _as_the_tasks_fault("The solution's files cannot be written"):
        await overwrite(session, solution.files)
    return await run_script(session, solution) if solution.command else None


class Workspace:
    """`end_state` is there once the block of `open` has ended without an exception."""

    def __init__(self, task: TaskRow, context: GradingContext) -> None:
        self._task, self._tests, self._open_session = task, task.tests, opener_of(context)
        self._context = context
        self._verdict: _Verdict | None = None
        self.metrics = {"setup_seconds": 0.0, "test_seconds": 0.0}

    @property
    def end_state(self) -> EndState | None:
        return self._verdict.state if self._verdict else None

    @contextmanager
    def _timed(self, metric: str, reason: str) -> Iterator[None]:
        began = time.monotonic()
        with waiting(reason):
            yield
        self.metrics[metric] += time.monotonic() - began

    @asynccontextmanager
    async def _session(self, task: TaskRow) -> AsyncIterator[TaskSession]:
        async with self._open_session(image=task.image) as plain:
            wanted = shlex.quote(task.workdir or ".")
            command = f'mkdir -p -- {wanted} && cd -- {wanted} && pwd -P && echo "${{TMPDIR:-/tmp}}"'
            with _as_the_tasks_fault("The task's workdir cannot be made"), waiting():
                *_, folder, scratch = (await chore(plain, command)).splitlines()
            yield TaskSession(plain, folder, scratch, task.env, is_moved=task.workdir is not None)

    @asynccontextmanager
    async def _session_for_tests(self) -> AsyncIterator[TaskSession]:
        task, tests = self._task, self._tests
        if tests.image:
            task = TaskRow.model_construct(image=tests.image, workdir=tests.workdir, tests=tests)
        async with self._session(task) as session:
            await _set_up(session, task)
            yield session

    @asynccontextmanager
    async def open(self) -> AsyncIterator[TaskSession]:
        """Gives the session in which the model works. The tests run when the block ends."""
        async with self._play() as session:
            yield session
        assert self._verdict
        if self._verdict.is_unconfirmed and self._task.solution:
            # If honest work is not confirmed either, 0 would be a wrong reward.
            with self._timed("test_seconds", _TESTING):
                await Workspace(self._task, self._context).play_solution(self._task.solution)

    async def play_solution(self, solution: Script) -> Result | None:
        """Takes the place of `open`. Returns the result of the solution's command, if it has one."""
        async with self._play() as session:
            result = await _apply_solution(session, solution)
        assert self._verdict
        if self._verdict.is_unconfirmed:
            raise BrokenTask(
                "The task's solution passes only in the session where it ran. It needs a change that a "
                "new one does not get, such as to /etc or /usr. `session: Same` on the reward end_state "
                "grades such tasks, but lets a model tamper with their tests."
            )
        return result

    @asynccontextmanager
    async def _play(self) -> AsyncIterator[TaskSession]:
        async with AsyncExitStack() as held:
            session = await held.enter_async_context(self._session(self._task))
            with self._timed("setup_seconds", "Episodes set up their tasks."):
                await _set_up(session, self._task)
                judge = await self._judge_for(session)
            yield session
            with self._timed("test_seconds", _TESTING):
                await session.end_processes()
                self._verdict = verdict = await judge(session, held.aclose)
        self.metrics["tests_without_verdict"] = float(verdict.state.value is None)
        if self._tests.session == "Both":
            self.metrics["tests_unconfirmed"] = float(verdict.is_unconfirmed)

    async def _judge_for(self, untouched: TaskSession) -> _Judge:
        if self._tests.session == "Same":
            return self._judge_in_same
        judge = self._judge_in_new if self._tests.session == "New" else self._judge_in_both
        return partial(judge, await self._first_survey(untouched))

    async def _judge_in_same(self, session: TaskSession, leave: _Leave) -> _Verdict:
        outcome = await self._test(session)
        await leave()
        return _Verdict(await self._settled(outcome))

    async def _judge_in_new(self, start: _Start, session: TaskSession, leave: _Leave) -> _Verdict:
        left = await self._collect(session, *start)
        await leave()
        return _Verdict(await self._state_of(left))

    async def _judge_in_both(self, start: _Start, session: TaskSession, leave: _Leave) -> _Verdict:
        # The changes are read before any test is there, so nothing that sees one can alter them.
        left = await self._collect(session, *start)
        in_place = await self._judge_in_same(session, leave)
        return _lower(in_place.state, await self._state_of(left)) if in_place.state.reward > 0 else in_place

    async def _state_of(self, left: Parcel | EndState) -> EndState:
        return await self._settled(await self._test_anew(left)) if isinstance(left, Parcel) else left

    async def _first_survey(self, session: TaskSession) -> _Start:
        """There is no listing if the tests will be given whole files."""
        tests = self._tests
        if tests.session == "New" and session.folder == "/" and not tests.artifacts:
            raise BrokenTask(
                "The task's working folder is /, which is too much to compare. Give it a workdir."
            )
        can_write = f"[ -w {shlex.quote(session.folder)} ]"
        if not tests.artifacts and (await session.plain.run(can_write)).exit_code != 0:
            raise BrokenTask(
                f"The task's working folder {session.folder} cannot be changed. Give it to the session's "
                "user, or set spec.sandbox.pods.root."
            )
        # Even where it is not kept, it shows that the image can make one.
        with _as_the_tasks_fault("The task's files cannot be listed for a new session"):
            scope = await scope_of(session, tests)
            before = await survey(session, tests, scope)
        return scope, None if tests.artifacts else before

    async def _collect(self, session: TaskSession, scope: Scope, before: bytes | None) -> Parcel | EndState:
        try:
            return await collect(session, self._tests, scope, before)
        except (ChoreFailed, OSError) as error:
            return _spoiled("The episode's changes could not be read", error)

    async def _test_anew(self, parcel: Parcel) -> EndState | Exception:
        async with self._session_for_tests() as session:
            try:
                await deliver(session, parcel)
            except (ChoreFailed, OSError) as error:
                return _spoiled("The episode's changes could not be applied", error)
            state = await self._test(session)
        if isinstance(state, EndState) and parcel.left_out:
            names = shortened(", ".join(parcel.left_out), _MAX_CAUSE_CHARS)
            return replace(state, summary=f"{state.summary} Left out, as too large: {names}.")
        return state

    async def _test(self, session: TaskSession) -> EndState | Exception:
        """Returns the error if the tests cannot be put in place, which may be either's fault."""
        try:
            await place_tests(session, self._tests)
        except (ChoreFailed, OSError) as error:
            return error
        return await run_tests(session, self._tests)

    async def _settled(self, outcome: EndState | Exception) -> EndState:
        """Raises BrokenTask if the tests cannot be put in place even where the model has done nothing."""
        if isinstance(outcome, EndState):
            return outcome
        async with self._session_for_tests() as session:
            with _as_the_tasks_fault("The task's tests cannot be put in place"):
                await place_tests(session, self._tests)
        return _spoiled("The tests could not be put in place", outcome)
