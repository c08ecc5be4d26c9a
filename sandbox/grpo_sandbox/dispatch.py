"""Gives programs to workers in order of arrival, once each, and tells a failure from a grade."""

import asyncio
import contextlib
import hashlib
import logging
import math
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from typing import Literal, NamedTuple

from grpo_api.grading import Failure, Grade, GradeRequest, Suite
from grpo_sandbox import metrics
from grpo_sandbox.jail.job import MIB, JailError, Job, Outcome
from grpo_sandbox.judge import Judge, suite_problem
from grpo_sandbox.providers import BadSuiteError, Provider
from grpo_sandbox.sharing import Shared

logger = logging.getLogger(__name__)

_REMEMBERED_BYTES = 4 * MIB
_LONGEST_RETRY_AFTER = 10


class _Known(NamedTuple):
    suite: Suite
    digest: bytes
    problem: str | None


class Batch(NamedTuple):
    """A request, parsed and fingerprinted."""

    programs: list[tuple[_Known, bytes]]

    @classmethod
    def parse(cls, body: bytes) -> "Batch":
        request = GradeRequest.model_validate_json(body)
        suites = [_Known(suite, _digest(suite), suite_problem(suite)) for suite in request.suites]
        return cls([(suites[program.suite], program.source) for program in request.programs])


def _digest(suite: Suite) -> bytes:
    digest = hashlib.sha256(suite.model_dump_json(exclude={"tests"}).encode())
    for case in suite.tests:
        digest.update(b"%d %d " % (len(case.input), len(case.output)))
        digest.update(case.input)
        digest.update(case.output)
    return digest.digest()


def _failed(reason: Literal["Outage", "BadSuite"], message: str) -> bytes:
    metrics.PROGRAMS.labels(reason).inc()
    return Grade(failure=Failure(reason=reason, message=message)).model_dump_json().encode()


class Dispatcher:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._judge = Judge(self.run)
        self._workers = asyncio.Semaphore(provider.workers)
        # Grades are kept as JSON, which is a tenth of the size of the objects.
        self._grades = Shared[bytes](_REMEMBERED_BYTES, len)
        self._typical_seconds = 0.0
        self.unfinished = 0
        metrics.WORKERS.set(provider.workers)

    def retry_after_seconds(self) -> int:
        """About when half of the queue will be done, so that workers never run dry."""
        seconds = self.unfinished * self._typical_seconds / self._provider.workers / 2
        return min(max(1, math.ceil(seconds)), _LONGEST_RETRY_AFTER)

    def accept(self, work: Iterable[Coroutine[None, None, bytes]]) -> asyncio.Future[list[bytes]]:
        """Starts one task for each program, and counts them at once."""
        tasks = [asyncio.create_task(item) for item in work]
        self.unfinished += len(tasks)
        for task in tasks:
            task.add_done_callback(self._finish)
        return asyncio.gather(*tasks)

    def _finish(self, _: object) -> None:
        self.unfinished -= 1

    def grade(self, batch: Batch) -> asyncio.Future[list[bytes]]:
        """A `Grade` for each program, as JSON."""
        return self.accept(self._grade_once(*program) for program in batch.programs)

    async def _grade_once(self, known: _Known, source: bytes) -> bytes:
        if known.problem:
            return _failed("BadSuite", known.problem)
        key = hashlib.sha256(known.digest + source).digest()
        if key in self._grades:
            metrics.REUSED.inc()
        try:
            return await self._grades.get(key, lambda: self._grade(known.suite, source))
        except BadSuiteError as error:
            return _failed("BadSuite", str(error))
        except JailError as error:
            return _failed("Outage", str(error))

    async def _grade(self, suite: Suite, source: bytes) -> bytes:
        async with self.worker():
            grade = await self._judge.grade(suite, source)
        metrics.PROGRAMS.labels("Passed" if grade.passed else "Failed").inc()
        metrics.CPU_SECONDS.inc(sum(result.cpu_seconds for result in grade.results))
        for result in grade.results:
            metrics.TESTS_BY_VERDICT[result.verdict].inc()
        return grade.model_dump_json(exclude_defaults=True).encode()

    @contextlib.asynccontextmanager
    async def worker(self) -> AsyncIterator[None]:
        arrived = time.monotonic()
        with metrics.QUEUED.track_inprogress():
            await self._workers.acquire()
        began = time.monotonic()
        metrics.QUEUE_SECONDS.observe(began - arrived)
        try:
            with metrics.BUSY.track_inprogress():
                yield
        finally:
            self._workers.release()
            seconds = time.monotonic() - began
            metrics.RUN_SECONDS.observe(seconds)
            self._typical_seconds += (seconds - self._typical_seconds) / 20

    async def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Call while holding a worker. A provider replaces what failed, so one more try usually works."""
        try:
            return await self._provider.run(jobs)
        except JailError as error:
            logger.warning("Running a job again, because %s", error)
            metrics.RETRIES.inc()
            return await self._provider.run(jobs)
