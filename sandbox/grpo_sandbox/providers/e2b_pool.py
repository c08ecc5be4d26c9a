"""Keeps up to a fixed number of E2B sandboxes: creates them on demand, lends them out and kills them."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine

from grpo_sandbox import metrics
from grpo_sandbox.jail.job import MIB, JailError
from grpo_sandbox.providers import BadSuiteError
from grpo_sandbox.providers.e2b_account import Account, Sandbox

logger = logging.getLogger(__name__)

# A notebook kernel keeps several copies of every cell, in the memory that is set aside for it.
_MAX_BYTES_SENT = 64 * MIB
_KILL_AGAIN_SECONDS = 2
# A sandbox whose creation timed out may appear after the first search for it.
_SWEEP_AGAIN_SECONDS = 30
_CLOSE_SECONDS = 20


class Pool:
    """A sandbox holds its place from before it is created until it is known to be gone."""

    def __init__(self, account: Account, size: int, idle_seconds: float) -> None:
        self._account = account
        self.size = size
        self._idle_seconds = idle_seconds
        self._known: set[str] = set()
        self._idle: dict[Sandbox, asyncio.TimerHandle] = {}
        self._waiters: dict[asyncio.Future[Sandbox], bool] = {}
        """In order, each with whether it is for a session."""
        self._in_sessions: set[Sandbox] = set()
        self._creating = 0
        self._starting = 0
        self._in_service = 0
        self._sweep_due = False
        self._closed = False
        self._changed = asyncio.Event()
        self._chores: set[asyncio.Task[None]] = set()
        self._grower: asyncio.Task[None] | None = None

    @contextlib.asynccontextmanager
    async def lease(self, seconds: float, *, for_session: bool = False) -> AsyncIterator[Sandbox]:
        """A sandbox that will live that long. It is killed unless its job ends in good order.

        A session gets one only if another is left for grading, since E2B may refuse to create more.
        """
        while (sandbox := await self._take(for_session)).ends_at < time.monotonic() + seconds:
            self._retire(sandbox)
        try:
            yield sandbox
        except BadSuiteError:
            self._offer(sandbox)
            raise
        except BaseException:
            self._retire(sandbox)
            raise
        self._offer(sandbox)

    def _may_lend(self, for_session: bool) -> bool:
        return not for_session or self._in_service - len(self._in_sessions) > 1

    def _lend(self, sandbox: Sandbox, for_session: bool) -> Sandbox:
        if for_session:
            self._in_sessions.add(sandbox)
        return sandbox

    async def _take(self, for_session: bool) -> Sandbox:
        if self._idle and self._may_lend(for_session):
            sandbox, timer = self._idle.popitem()
            timer.cancel()
            return self._lend(sandbox, for_session)
        waiter: asyncio.Future[Sandbox] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = for_session
        self._grower = self._grower or asyncio.create_task(self._grow())
        self._changed.set()
        try:
            return await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and waiter.exception() is None:
                self._offer(waiter.result())
            raise
        finally:
            self._waiters.pop(waiter, None)

    def _offer(self, sandbox: Sandbox) -> None:
        if self._closed or sandbox.is_spent or sandbox.bytes_sent > _MAX_BYTES_SENT:
            self._retire(sandbox)
            return
        self._in_sessions.discard(sandbox)
        for waiter, for_session in self._waiters.items():
            if not waiter.done() and self._may_lend(for_session):
                del self._waiters[waiter]
                waiter.set_result(self._lend(sandbox, for_session))
                return
        self._idle[sandbox] = asyncio.get_running_loop().call_later(self._idle_seconds, self._retire, sandbox)

    def _retire(self, sandbox: Sandbox) -> None:
        if timer := self._idle.pop(sandbox, None):
            timer.cancel()
        self._in_sessions.discard(sandbox)
        self._in_service -= 1
        self._begin(self._kill(sandbox))

    def _begin(self, chore: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    def _wants_more(self) -> bool:
        return len(self._waiters) > self._starting and len(self._known) + self._creating < self.size

    async def _grow(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            while self._wants_more() or (self._sweep_due and not self._creating):
                await self._account.wait_for_turn()
                if self._sweep_due:
                    if self._creating:
                        break
                    self._sweep_due = False
                    await self._sweep()
                if self._wants_more():
                    self._creating += 1
                    self._starting += 1
                    self._begin(self._add())
                    # Lets the creation take its turn before the next one asks when its own is.
                    await asyncio.sleep(0)

    async def _add(self) -> None:
        sandbox = None
        try:
            try:
                sandbox = await self._account.create()
            finally:
                self._creating -= 1
            self._known.add(sandbox.id)
            metrics.E2B_SANDBOXES.set(len(self._known))
            if not self._closed:
                await sandbox.install()
        except JailError as error:
            logger.warning("%s", error)
            if sandbox:
                self._begin(self._kill(sandbox))
            elif self._account.may_have_strays:
                self._plan_sweep()
                asyncio.get_running_loop().call_later(_SWEEP_AGAIN_SECONDS, self._plan_sweep)
            # While other sandboxes work, waiting for one of them is only slower.
            others_installing = self._starting - self._creating - 1
            if not self._in_service and not others_installing:
                self._fail_waiters(error)
            elif self._in_service == 1 and not self._in_sessions and not others_installing:
                self._fail_waiters(error, only_sessions=True)
        else:
            self._in_service += 1
            self._offer(sandbox)
        finally:
            self._starting -= 1
            self._changed.set()

    def _fail_waiters(self, error: JailError, *, only_sessions: bool = False) -> None:
        for waiter, for_session in list(self._waiters.items()):
            if not waiter.done() and (for_session or not only_sessions):
                del self._waiters[waiter]
                waiter.set_exception(type(error)(str(error)))

    async def _kill(self, sandbox: Sandbox) -> None:
        while time.monotonic() < sandbox.ends_at:
            try:
                await self._account.kill(sandbox.id)
                break
            except JailError as error:
                logger.warning("%s", error)
                if not self._in_service and not self._starting and len(self._known) >= self.size:
                    self._fail_waiters(error)
                await asyncio.sleep(_KILL_AGAIN_SECONDS)
        self._known.discard(sandbox.id)
        metrics.E2B_SANDBOXES.set(len(self._known))
        self._changed.set()

    def _plan_sweep(self) -> None:
        self._sweep_due = True
        self._changed.set()

    async def _sweep(self) -> None:
        try:
            await self._account.kill_strays(self._known)
        except JailError as error:
            logger.warning("%s", error)

    async def close(self) -> None:
        """Waits for sandboxes on loan, and for a creation in progress, so that its id is learnt."""
        self._closed = True
        if self._grower:
            self._grower.cancel()
        for sandbox in list(self._idle):
            self._retire(sandbox)
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                while self._known or self._starting:
                    self._changed.clear()
                    await self._changed.wait()
                if self._account.may_have_strays:
                    await self._sweep()
        except TimeoutError:
            logger.error("E2B did not confirm the end of %s. They expire by themselves.", sorted(self._known))
