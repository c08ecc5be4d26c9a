"""Runs jobs in E2B sandboxes.

Each sandbox gets a copy of the jail and proves it before its first job. That is what makes it safe to
reuse: a program can leave no file and no process behind, and never sees the notebook kernel.
"""

import asyncio
import logging
import time
from collections.abc import Sequence

from grpo_sandbox.jail import probe, remote
from grpo_sandbox.jail.job import CannotIsolateError, JailError, Job, Outcome
from grpo_sandbox.jail.warden import patience_seconds
from grpo_sandbox.providers import fit, require_memory, require_writing
from grpo_sandbox.providers.e2b_account import Account
from grpo_sandbox.providers.e2b_pool import Pool

logger = logging.getLogger(__name__)

_RECHECK_SECONDS = 5


class E2B:
    def __init__(self, account: Account, concurrency: int, idle_seconds: float) -> None:
        self.workers = concurrency
        self.pool = Pool(account, concurrency, idle_seconds)
        self._failure: str | None = None
        self._recheck: asyncio.Task[None] | None = None
        self._recheck_at = 0.0

    async def start(self) -> None:
        """A wrong key or an unfit template is refused. In an outage the router starts, unready."""
        try:
            await self.run([probe.CANARY])
        except CannotIsolateError:
            raise
        except JailError as error:
            logger.warning("E2B is not usable yet: %s", error)

    async def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        seconds = patience_seconds(jobs)
        try:
            async with self.pool.lease(seconds) as sandbox:
                require_writing(jobs, sandbox.landlock_abi)
                fitted = fit(jobs, sandbox.memory_bytes)
                cell = f"remote.run('{await asyncio.to_thread(remote.pack, fitted)}')"
                outcomes = [Outcome(*fields) for fields in await sandbox.execute(cell, seconds)]
        except JailError as error:
            self._failure = str(error)
            raise
        self._failure = None
        require_memory(jobs, fitted, outcomes)
        return outcomes

    async def check(self) -> None:
        """Ready while the last job worked, since a trial costs a sandbox. Else tries in the background."""
        if self._failure is None:
            return
        if (self._recheck is None or self._recheck.done()) and time.monotonic() >= self._recheck_at:
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS
            self._recheck = asyncio.create_task(self._try_again())
        raise JailError(self._failure)

    async def _try_again(self) -> None:
        try:
            await self.run([probe.CANARY])
        except JailError as error:
            logger.warning("E2B is still not usable: %s", error)

    async def close(self) -> None:
        if self._recheck:
            self._recheck.cancel()
            await asyncio.wait([self._recheck])
        await self.pool.close()
