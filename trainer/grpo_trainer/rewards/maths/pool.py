"""Worker processes that judge maths, so that no answer can hang or crash the trainer."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable, Iterable

from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.maths.questions import READY, Question, Verdict

_START_SECONDS = 300
_TRIES = 3
# A worker's deadline counts CPU time, so that a busy node changes no reward. The clock only catches a worker
# that gets no CPU at all.
_CLOCK_SECONDS_PER_CPU_SECOND = 30
_OWN_FAULT = (-signal.SIGPROF, -signal.SIGSEGV)


class MathsPool:
    """Starts its workers when they are first needed and replaces those that die."""

    def __init__(self, workers: int, on_progress: Callable[[], None]) -> None:
        self._workers = [_Worker() for _ in range(max(1, workers))]
        self._on_progress = on_progress
        self._one_batch = asyncio.Lock()

    async def judge(self, questions: Iterable[Question]) -> dict[Question, Verdict]:
        """The verdict on each distinct question."""
        waiting = list(dict.fromkeys(questions))
        verdicts: dict[Question, Verdict] = {}

        async def work(worker: _Worker) -> None:
            while waiting:
                question = waiting.pop()
                verdicts[question] = await worker.judge(question)
                self._on_progress()

        async with self._one_batch:
            ended = await asyncio.gather(*map(work, self._workers), return_exceptions=True)
        for error in ended:
            if error is not None:
                raise error
        return verdicts

    async def close(self) -> None:
        async with self._one_batch:
            for worker in self._workers:
                await worker.stop()


class _Worker:
    def __init__(self) -> None:
        self._process: Process | None = None

    async def judge(self, question: Question) -> Verdict:
        for _ in range(_TRIES):
            try:
                verdict = await self._ask(question)
            except asyncio.CancelledError:
                # Its late verdict must not be taken for that of the next question.
                await self.stop()
                raise
            if verdict is not None:
                return verdict
        return Verdict.OUTAGE

    async def _ask(self, question: Question) -> Verdict | None:
        """None if the worker was lost through no fault of the question."""
        process = self._process or await self._start()
        assert process.stdin
        with contextlib.suppress(TimeoutError, ConnectionError):
            async with asyncio.timeout(_CLOCK_SECONDS_PER_CPU_SECOND * (question.seconds + 1)):
                process.stdin.write(json.dumps(question).encode() + b"\n")
                await process.stdin.drain()
                if line := await _read_line(process):
                    return Verdict(line)
                await process.wait()
        await self.stop()
        return Verdict.TIMEOUT if process.returncode in _OWN_FAULT else None

    async def _start(self) -> Process:
        # A new interpreter: a fork would copy the trainer's threads' locks, and multiprocessing's spawn
        # would import its __main__ again.
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "grpo_trainer.rewards.maths.worker"),
            stdin=PIPE,
            stdout=PIPE,
            # The order of sets steers sympy, and every rank must reach the same verdict.
            env={**os.environ, "PYTHONHASHSEED": "0"},
        )
        with contextlib.suppress(TimeoutError):
            if await asyncio.wait_for(_read_line(process), _START_SECONDS) == READY:
                return process
        await self.stop()
        raise RewardError(
            "the process that judges maths rewards did not start; its error is on standard error. "
            "It needs the `rewards` extra: pip install 'grpo-operator[rewards]'."
        )

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.communicate()


async def _read_line(process: Process) -> str:
    assert process.stdout
    return (await process.stdout.readline()).decode().strip()
