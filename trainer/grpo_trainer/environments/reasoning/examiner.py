"""Asks for puzzles and scores in one sandbox session, which all the episodes of a process share."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from grpo_api.base import Json
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.playing_now import waiting
from grpo_trainer.sessions import BlockingSession, Result, open_blocking_session
from grpo_trainer.sessions.connection import SessionLost

T = TypeVar("T")

_IMPORT_SECONDS, _PUZZLE_SECONDS, _GRADE_SECONDS = 120, 60, 10
_TRIES = 3
_QUESTIONS_KEPT = 1024


class Puzzle(NamedTuple):
    task: str
    options: str
    """As JSON."""
    seed: int


def _last_line(result: Result) -> str:
    return result.output.strip().rpartition("\n")[2]


def _reported(result: Result) -> Json:
    if result.exit_code != 0:
        raise SessionLost(f"the session of Reasoning Gym broke down: {_last_line(result)}")
    report: Json = json.loads(_last_line(result))
    return report


class Examiner:
    """Any thread may use it, and calls take turns. Their time does not count towards an episode's.

    The session is kept, since importing the package takes a hundred times as long as grading an answer. It
    makes the puzzles too, because some follow the order of a set, and its hashes are the same for every rank.
    """

    def __init__(self, context: GradingContext) -> None:
        self._context, self._turn = context, threading.Lock()
        self._stack = contextlib.ExitStack()
        self._session: BlockingSession | None = None
        self._is_closed = False
        self._question = functools.lru_cache(_QUESTIONS_KEPT)(self._prepare)

    def question(self, puzzle: Puzzle) -> str:
        """Raises RewardError for a task or for options that give no puzzle."""
        return self._retrying(lambda: self._question(puzzle))

    def score(self, puzzle: Puzzle, answer: str) -> float:
        """Gives 0 to an answer that breaks the grader, or runs it into a limit. An outage is raised."""
        return self._retrying(lambda: self._grade(puzzle, answer))

    def _retrying(self, work: Callable[[], T]) -> T:
        """Nothing here has an effect, so what a lost session was doing can be done again in the next."""
        with waiting(), self._turn:
            for _ in range(_TRIES - 1):
                with contextlib.suppress(SessionLost):
                    return work()
            return work()

    def _prepare(self, puzzle: Puzzle) -> str:
        result = self._run(f"prepare{tuple(puzzle)!a}", _PUZZLE_SECONDS)
        if result.exit_code is None or result.is_cut:
            cause = "it is too long" if result.is_cut else _last_line(result)
            raise RewardError(
                f"options: {puzzle.task} made no puzzle for the seed {puzzle.seed}: {cause} Make it smaller"
            )
        if "error" in (report := _reported(result)):
            raise RewardError(report["error"])
        return str(report["question"])

    def _grade(self, puzzle: Puzzle, answer: str) -> float:
        # A new session has yet to make the puzzle, and the answer must not be charged for that.
        self._prepare(puzzle)
        result = self._run(f"grade{(*puzzle, answer)!a}", _GRADE_SECONDS)
        return 0.0 if result.exit_code is None else float(_reported(result)["score"])

    def _run(self, code: str, seconds: float) -> Result:
        """A session in which a call has not ended well is not used again."""
        has_ended_well = False
        try:
            self._session = self._session or self._open()
            result = self._session.python(code, seconds)
            has_ended_well = result.exit_code == 0
            self._context.on_progress()
            return result
        finally:
            if not has_ended_well:
                self._leave_session()

    def _open(self) -> BlockingSession:
        if self._is_closed:
            raise RewardError("the run is over")
        context = self._context
        session = self._stack.enter_context(
            open_blocking_session(
                image="",
                url=context.sandbox_url,
                token=context.sandbox_token,
                on_wait=context.on_wait,
                max_wait_seconds=context.max_wait_seconds,
            )
        )
        loaded = session.python(Path(__file__).with_name("in_session.py").read_text(), _IMPORT_SECONDS)
        if loaded.exit_code in (1, None):
            raise RewardError(
                f"the sandbox cannot import Reasoning Gym ({_last_line(loaded)}). Install the extra "
                "reasoning-gym beside the router, or in E2B's template, and leave sandbox.sessions.memoryMib "
                "at 512 or more"
            )
        return session

    def _leave_session(self) -> None:
        self._session = None
        self._stack.close()

    def close(self) -> None:
        self._is_closed = True
        self._leave_session()
