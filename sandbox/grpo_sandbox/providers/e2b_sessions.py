"""Holds each session in an E2B sandbox that it has to itself, in the same jail as the built-in provider's."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any

from grpo_api.sessions import Call
from grpo_sandbox.jail import remote
from grpo_sandbox.jail.job import MIB, CannotIsolateError, JailError
from grpo_sandbox.jail.session.host import KEEPER_SECONDS, patience_seconds
from grpo_sandbox.jail.session.messages import Limits, Reply
from grpo_sandbox.providers.e2b_account import LIFE_SECONDS, Account, Sandbox
from grpo_sandbox.providers.e2b_pool import Pool
from grpo_sandbox.providers.sessions import Done, OnQueue, keeper_answer, keeper_request

logger = logging.getLogger(__name__)

_TRIES = 3
_RETRY_SECONDS = 0.25
_CELL = "from grpo_sandbox.jail.session import served; served.perform({key!r}, {action!r}, {arguments!r})"
# A sandbox is given more time when less than this is left.
_MARGIN_SECONDS = LIFE_SECONDS / 2
_PROLONG_AGAIN_SECONDS = 10


def places_for_sessions(sandboxes: int) -> int:
    """A quarter is left for grading, since episodes hold their sessions while they wait for grades."""
    return sandboxes - max(1, sandboxes // 4)


class _Session:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self.is_settled = True
        """False during an action, and after one that was cut short."""

    async def call(self, call: Call, on_queue: OnQueue) -> Done:
        """With a sandbox to itself, it is never queued."""
        request = keeper_request(call)
        return keeper_answer(call, Reply(*await self.perform("call", [request], patience_seconds(request))))

    async def perform(self, action: str, arguments: list[object], seconds: float) -> Any:
        """Asks again after a lost reply. The key keeps the sandbox from acting twice."""
        self.is_settled = False
        packed = await asyncio.to_thread(remote.pack, arguments)
        cell = _CELL.format(key=uuid.uuid4().hex, action=action, arguments=packed)
        failures = 0
        while True:
            try:
                value = await self._sandbox.execute(cell, seconds)
            except JailError as error:
                if (failures := failures + 1) == _TRIES or isinstance(error, CannotIsolateError):
                    raise
                await asyncio.sleep(failures * _RETRY_SECONDS)
            else:
                self.is_settled = True
                return value


class E2BSessions:
    """Borrows from the pool that grades, so that both keep to the account's limits together."""

    def __init__(self, pool: Pool, account: Account, limits: Limits, capacity: int) -> None:
        self._has_room = places_for_sessions(pool.size) > 0
        # Without room, a client must still get as far as the reason.
        self.capacity = max(1, min(capacity, places_for_sessions(pool.size)))
        self._pool = pool
        self._account = account
        self._limits = limits

    async def start(self) -> None:
        """In an outage the router starts all the same."""
        try:
            async with self.open():
                pass
        except CannotIsolateError:
            raise
        except JailError as error:
            logger.warning("E2B holds no sessions yet: %s", error)

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[_Session]:
        if not self._has_room:
            raise CannotIsolateError(
                "with sessions, each replica needs two E2B sandboxes, one of them for grading: lower "
                "sandbox.replicas or raise sandbox.e2b.maxConcurrent"
            )
        async with self._pool.lease(KEEPER_SECONDS, for_session=True) as sandbox:
            if self._limits.memory_bytes > sandbox.memory_bytes:
                raise CannotIsolateError(
                    f"a session may use {self._limits.memory_bytes // MIB} MiB, but the E2B template has "
                    f"{sandbox.memory_bytes // MIB} for programs: give it more memory, or lower "
                    "sandbox.sessions.memoryMib"
                )
            session, keeping = _Session(sandbox), asyncio.create_task(self._keep_alive(sandbox))
            try:
                await session.perform("open", [self._limits, sandbox.landlock_abi], 2 * KEEPER_SECONDS)
                yield session
                if session.is_settled:
                    with contextlib.suppress(JailError):
                        await session.perform("close", [], KEEPER_SECONDS)
                sandbox.is_spent |= not session.is_settled
            finally:
                keeping.cancel()

    async def _keep_alive(self, sandbox: Sandbox) -> None:
        while True:
            await asyncio.sleep(sandbox.ends_at - time.monotonic() - _MARGIN_SECONDS)
            try:
                await self._account.prolong(sandbox, LIFE_SECONDS)
            except JailError as error:
                logger.warning("%s", error)
                await asyncio.sleep(_PROLONG_AGAIN_SECONDS)

    async def close(self) -> None:
        """The provider that grades closes the pool."""
