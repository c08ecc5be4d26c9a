"""The trainer's side of a worker: starts it, hands it episodes, and notices when it hangs or ends."""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import signal
from asyncio.subprocess import PIPE, Process
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any, Self

import psutil

from grpo_api.errors import Outage
from grpo_api.redaction import redacted
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes.stopwatch import Stopwatch
from grpo_trainer.rewards.custom.protocol import LENGTH_BYTES, framed
from grpo_trainer.workflows.task_sets import protocol
from grpo_trainer.workflows.task_sets.launching import Launch

logger = logging.getLogger(__name__)

_LOAD_SECONDS, _EXIT_SECONDS = 3600, 10
_LATE_SECONDS = 1
_GRACE_SECONDS = 5

Serve = Callable[[protocol.Complete | protocol.UseSession], Awaitable[Any]]


class WorkerLost(Outage):
    def __init__(self, cause: str, *, may_be_cause: bool) -> None:
        super().__init__(f"The task set's worker {cause}.")
        self.may_be_cause = may_be_cause
        """Whether the episode's code may have been running, as it did not wait for the trainer."""


@dataclass
class _Episode:
    serve: Serve
    stopwatch: Stopwatch
    result: asyncio.Future[protocol.Played] = field(default_factory=asyncio.Future)
    requests: set[asyncio.Task[None]] = field(default_factory=set)


class Worker:
    """One life of the process."""

    def __init__(self, process: Process) -> None:
        self._process, self._numbers = process, itertools.count()
        self._episodes: dict[int, _Episode] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._silent_seconds, self._last_words = 0.0, ""
        self.ending: str | None = None
        self._logging = self._spawn(self._log(), self._tasks)

    @classmethod
    async def start(cls, launch: Launch, load: protocol.Load) -> tuple[Self, protocol.Loaded]:
        """Raises RunFailure or Outage unless it has loaded the task set."""
        process = await asyncio.create_subprocess_exec(
            *launch.command, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=launch.env, start_new_session=True
        )
        worker = cls(process)
        try:
            loaded = await worker._load(load)
        except BaseException:
            await worker._kill()
            raise
        worker._spawn(worker._listen(), worker._tasks)
        worker._spawn(worker._watch(2 * load.block_seconds + _GRACE_SECONDS), worker._tasks)
        return worker, loaded

    @staticmethod
    def _spawn(work: Coroutine[Any, Any, None], kept: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        kept.add(task := asyncio.create_task(work))
        task.add_done_callback(kept.discard)
        return task

    def _send(self, message: object) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            self._process.stdin.write(framed(message))

    async def _receive(self) -> object:
        """Gives None if the process has ended."""
        assert self._process.stdout
        read = self._process.stdout.readexactly
        try:
            return pickle.loads(await read(int.from_bytes(await read(LENGTH_BYTES))))
        except asyncio.IncompleteReadError:
            return None

    async def _log(self) -> None:
        assert self._process.stderr
        while data := await self._process.stderr.read(2**16):
            for line in filter(str.strip, redacted(data.decode(errors="replace")).splitlines()):
                logger.info("Task set: %s", line)
                self._last_words = line[:300]

    async def _load(self, load: protocol.Load) -> protocol.Loaded:
        self._send(load)
        try:
            answer = await asyncio.wait_for(self._receive(), _LOAD_SECONDS)
        except TimeoutError:
            raise Outage(f"The task set {load.taskset} did not load in {_LOAD_SECONDS} s.") from None
        if isinstance(answer, protocol.Loaded):
            return answer
        if isinstance(answer, protocol.Failure):
            message = redacted(answer.message)
            raise Outage(message) if answer.is_outage else RunFailure("InvalidSpec", message)
        message = f"The worker {await self._cause_of_end()} while it loaded {load.taskset}."
        if (self._process.returncode or 0) < 0:
            raise Outage(message)
        said = f" It last wrote: {self._last_words}." if self._last_words else ""
        raise RunFailure(
            "InvalidSpec", f"spec.workflow.taskset: {message}{said} Check it, and that its Python is 3.11+."
        )

    async def _cause_of_end(self) -> str:
        await asyncio.wait([self._logging], timeout=1)
        await self._kill()
        code = self._process.returncode or 0
        return f"ended with status {code}" if code >= 0 else f"ended with signal {-code}"

    async def _listen(self) -> None:
        while (message := await self._receive()) is not None:
            if isinstance(message, protocol.Beat):
                self._silent_seconds = 0
            elif isinstance(message, protocol.Ask) and (episode := self._episodes.get(message.episode)):
                self._spawn(self._answer(message, episode), episode.requests)
            elif isinstance(message, protocol.Played):
                episode = self._episodes.get(message.episode)
                if episode and not episode.result.done():
                    episode.result.set_result(message)
        self._give_up(await self._cause_of_end())

    async def _answer(self, ask: protocol.Ask, episode: _Episode) -> None:
        try:
            self._send(protocol.Answer(ask.number, await episode.serve(ask.request)))
        except Exception as error:  # it ends the episode, whatever the task set would make of it
            if not episode.result.done():
                episode.result.set_exception(error)

    async def _watch(self, limit_seconds: float) -> None:
        """Stops the episodes' time while one blocks the rest. The worker interrupts that one, if it can."""
        while not self.ending:
            with contextlib.ExitStack() as pauses:
                for episode in self._episodes.values() if self._silent_seconds > _LATE_SECONDS else ():
                    pauses.enter_context(episode.stopwatch.paused())
                await asyncio.sleep(protocol.BEAT_SECONDS)
            self._silent_seconds += protocol.BEAT_SECONDS
            if self._silent_seconds > limit_seconds:
                self._give_up(f"hung for {limit_seconds:g} s, and was killed")
                await self._kill()

    def _give_up(self, cause: str) -> None:
        if self.ending is None:
            logger.warning("The task set's worker %s. The next episode starts another.", cause)
        self.ending = self.ending or cause
        for episode in self._episodes.values():
            if not episode.result.done():
                episode.result.set_exception(WorkerLost(self.ending, may_be_cause=not episode.requests))

    async def play(self, task: int, serve: Serve, stopwatch: Stopwatch) -> protocol.Played:
        if self.ending:
            raise WorkerLost(self.ending, may_be_cause=False)
        number = next(self._numbers)
        self._episodes[number] = episode = _Episode(serve, stopwatch)
        self._send(protocol.Play(number, task))
        try:
            return await episode.result
        finally:
            del self._episodes[number]
            self._send(protocol.Cancel(number))
            for request in episode.requests:
                request.cancel()
            await asyncio.gather(*episode.requests, return_exceptions=True)

    async def _kill(self) -> None:
        """The library starts its programs in sessions of their own, so the group is not all of them."""
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(self._process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(TimeoutError):  # it waits for the pipes too, which another may hold
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)

    async def close(self) -> None:
        """Lets it end by itself first, so that it removes the folders of its tool servers."""
        self.ending = self.ending or "was closed"
        assert self._process.stdin
        self._process.stdin.close()
        await asyncio.wait([self._logging], timeout=_EXIT_SECONDS)
        await self._kill()


class RestartingWorker:
    """Starts a worker when one is needed, and another once that has ended."""

    def __init__(self, launch: Launch, load: protocol.Load) -> None:
        self._launch, self._load = launch, load
        self._starting: asyncio.Task[tuple[Worker, protocol.Loaded]] | None = None

    def _running(self) -> Worker | None:
        start = self._starting
        if start is None or not start.done() or start.cancelled() or start.exception():
            return None
        worker, _ = start.result()
        return None if worker.ending else worker

    async def started(self) -> tuple[Worker, protocol.Loaded]:
        """All who wait for it share one start, and its failure."""
        if self._starting is None or (self._starting.done() and not self._running()):
            self._starting = asyncio.create_task(Worker.start(self._launch, self._load))
        return await asyncio.shield(self._starting)

    async def close(self) -> None:
        if worker := self._running():
            await worker.close()
        elif self._starting:
            self._starting.cancel()
            await asyncio.gather(self._starting, return_exceptions=True)
