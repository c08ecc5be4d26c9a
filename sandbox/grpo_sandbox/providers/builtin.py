"""Runs jobs in jails beside the router."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import AsyncIterator, Sequence

from grpo_sandbox import metrics
from grpo_sandbox.jail import probe
from grpo_sandbox.jail.job import MIB, CannotIsolateError, JailError, Job, Outcome
from grpo_sandbox.jail.syscalls import SUPPORTED
from grpo_sandbox.jail.warden import Isolation, Warden, patience_seconds
from grpo_sandbox.providers import fit, require_memory, require_writing

logger = logging.getLogger(__name__)

_RECENT_SECONDS = 2


class MemoryBudget:
    """Lets jobs start, in order, while the sum of their limits fits, so that none can starve the router.

    What sessions keep between their calls is set aside. Only they can free it, so a job alone always starts.
    """

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self.kept = 0
        self._turn = asyncio.Lock()
        self._waiting = 0
        self._freed = asyncio.Event()

    def _admits(self, amount: int) -> bool:
        return amount <= self._free - self.kept or self._free == self.total

    def would_wait(self, amount: int) -> bool:
        return self._waiting > 0 or not self._admits(amount)

    @contextlib.asynccontextmanager
    async def hold(self, amount: int) -> AsyncIterator[int]:
        """Yields how much of the amount there is room for. Only a job that runs alone can get less."""
        self._waiting += 1
        try:
            async with self._turn:
                while not self._admits(amount):
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self._waiting -= 1
        room = max(0, min(amount, self._free - self.kept))
        self._free -= amount
        try:
            yield room
        finally:
            self._free += amount
            self._freed.set()

    def keep(self, change: int) -> None:
        self.kept += change
        self._freed.set()


class Builtin:
    def __init__(self, isolation: Isolation, workers: int, memory_bytes: int) -> None:
        self.workers = workers
        self._isolation = isolation
        self.memory = MemoryBudget(memory_bytes)
        self._wardens = [Warden(isolation)]
        self._idle: asyncio.LifoQueue[Warden] = asyncio.LifoQueue()
        self.landlock_abi = 0
        self._worked_at: float | None = None

    async def start(self) -> None:
        if not SUPPORTED:
            raise CannotIsolateError("the jail needs Linux on x86-64 or arm64. Use the E2B provider")
        probe.verify(self._wardens[0])
        self.landlock_abi = self._wardens[0].landlock_abi
        if not self.landlock_abi:
            # Only Landlock hides a checker's files and a compiled program's memory from a neighbour.
            self.workers = 1
            logger.warning("No Landlock here: programs run one at a time and cannot write files.")
        # A zygote that starts later must not settle for less than the first one had.
        isolation = self._isolation._replace(needs_landlock=bool(self.landlock_abi))
        self._wardens += [Warden(isolation) for _ in range(self.workers - 1)]
        for warden in reversed(self._wardens):
            self._idle.put_nowait(warden)
        metrics.LANDLOCK_ABI.set(self.landlock_abi)
        logger.info(
            "The jail holds: Landlock ABI %d, %d workers, %d MiB for programs.",
            *(self.landlock_abi, self.workers, self.memory.total // MIB),
        )

    async def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        require_writing(jobs, self.landlock_abi)
        fitted = fit(jobs, self.memory.total)
        async with self.memory.hold(sum(job.memory_bytes for job in fitted)):
            outcomes = await self._run(fitted)
        require_memory(jobs, fitted, outcomes)
        return outcomes

    async def _run(self, jobs: Sequence[Job]) -> list[Outcome]:
        warden = await self._idle.get()
        outcomes: list[Outcome] = []
        try:
            with contextlib.closing(warden.steps(jobs, outcomes)) as steps:
                for connection in steps:
                    await _readable(connection, patience_seconds(jobs))
        except JailError:
            self._worked_at = None
            raise
        finally:
            self._idle.put_nowait(warden)
        self._worked_at = time.monotonic()
        return outcomes

    async def check(self) -> None:
        """Runs a program, unless one has just run or all workers are busy and the last job worked."""
        if self._worked_at and (self._idle.empty() or time.monotonic() - self._worked_at < _RECENT_SECONDS):
            return
        [outcome] = await self._run([probe.CANARY])
        if outcome.stdout != probe.CANARY_OUTPUT:
            self._worked_at = None
            raise JailError(f"a test program ended with status {outcome.status} and the wrong output")

    async def close(self) -> None:
        for warden in self._wardens:
            warden.close()


async def _readable(connection: socket.socket, seconds: float) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(connection.fileno(), ready.set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    except TimeoutError:
        raise JailError(f"the jail did not answer in {seconds:.0f} s") from None
    finally:
        loop.remove_reader(connection.fileno())
