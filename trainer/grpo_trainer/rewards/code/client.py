"""Gets a batch of programs graded, through lost replicas and outages."""

import asyncio
import uuid
from collections.abc import Iterator, Sequence

from grpo_api.grading import Case, Grade, Language, Suite
from grpo_trainer.core.errors import SandboxUnavailable
from grpo_trainer.rewards.code.problems import PART_BYTES
from grpo_trainer.rewards.code.router import BusyError, Job, Router, RouterError, UnreachableError
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.outage_wait import OutageWait

PROGRAMS_PER_REQUEST = 16
REQUESTS_AT_ONCE = 8
TRIES = 5
"""Rounds in a row that grade nothing, after which what is left is an outage."""

_MAX_DOUBLINGS = 4
_EMPTY_PROGRAMS: dict[Language, str] = {"python": "# {}\n", "cpp": "// {}\nint main() {{}}\n"}


class Batch:
    """Gets programs graded in rounds: each round sends what the last one could not get graded."""

    def __init__(self, router: Router, jobs: Sequence[Job], context: GradingContext) -> None:
        self._router = router
        self._jobs = jobs
        self._context = context
        self._grades: dict[int, Grade] = {}
        self._trouble = RouterError()

    async def grade(self, tolerated: float) -> list[Grade | None]:
        """A grade for each job, or None after an outage. While over `tolerated` are left, it waits."""
        stalled = rounds_while_healthy = 0
        with OutageWait(
            self._context.on_wait, self._context.max_wait_seconds, SandboxUnavailable.given_up
        ) as wait:
            while pending := self._pending():
                if stalled >= TRIES:
                    is_busy = isinstance(self._trouble, BusyError)
                    # If other programs are graded and these are not, no wait will fix it.
                    if not is_busy and (len(pending) <= tolerated or rounds_while_healthy >= 2):
                        break
                    wait.report(self._reason_to_wait(len(pending)))
                if stalled:
                    await asyncio.sleep(self._context.retry_seconds * 2 ** min(stalled - 1, _MAX_DOUBLINGS))
                is_healthy = stalled >= TRIES and await self._grades_anything(self._jobs[pending[0]])
                # Smaller requests keep one program that breaks the router from costing the others.
                await self._round(pending, max(1, PROGRAMS_PER_REQUEST >> stalled))
                stalled = stalled + 1 if self._pending() == pending else 0
                rounds_while_healthy = rounds_while_healthy + 1 if stalled and is_healthy else 0
                if not stalled:
                    wait.end()
        return [self._grades.get(index) for index in range(len(self._jobs))]

    def _pending(self) -> list[int]:
        return [index for index in range(len(self._jobs)) if index not in self._grades]

    def _reason_to_wait(self, programs: int) -> str:
        return f"the sandbox router at {self._router.url} has not graded {programs} programs: {self._trouble}"

    async def _round(self, pending: Sequence[int], size: int) -> None:
        chunks = self._chunks(pending, size)

        async def send() -> None:
            for chunk in chunks:
                try:
                    grades = await self._router.grade([self._jobs[index] for index in chunk])
                except RouterError as error:
                    self._trouble = error
                    if isinstance(error, UnreachableError | BusyError):
                        return
                else:
                    self._keep(chunk, grades)

        try:
            async with asyncio.TaskGroup() as senders:
                for _ in range(REQUESTS_AT_ONCE):
                    senders.create_task(send())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _keep(self, chunk: Sequence[int], grades: Sequence[Grade]) -> None:
        for index, grade in zip(chunk, grades, strict=True):
            if grade.failure and grade.failure.reason == "Outage":
                self._trouble = RouterError(grade.failure.message.rstrip("."))
            else:
                self._grades[index] = grade
                self._context.on_progress()

    def _chunks(self, pending: Sequence[int], size: int) -> Iterator[list[int]]:
        chunk: list[int] = []
        sizes: dict[int, int] = {}
        for index in pending:
            suite = self._jobs[index].suite
            extra = 0 if id(suite) in sizes else _size(suite)
            if chunk and (len(chunk) == size or (extra and sum(sizes.values()) + extra > PART_BYTES)):
                yield chunk
                chunk, sizes = [], {}
            chunk.append(index)
            if id(suite) not in sizes:
                sizes[id(suite)] = _size(suite)
        if chunk:
            yield chunk

    async def _grades_anything(self, like: Job) -> bool:
        """Whether the router can run an empty program in this job's language, new to its cache."""
        language = like.suite.language
        source = _EMPTY_PROGRAMS[language].format(uuid.uuid4()).encode()
        try:
            grades = await self._router.grade(
                [Job(Suite(language=language, tests=[Case(input=b"")]), source)]
            )
        except RouterError:
            return False
        return grades[0].passed


def _size(suite: Suite) -> int:
    code = [*suite.files.values()]
    if suite.harness:
        code += [suite.harness.given, suite.harness.prelude, suite.harness.setup]
    return sum(len(test.input) + len(test.output) for test in suite.tests) + sum(map(len, code))
