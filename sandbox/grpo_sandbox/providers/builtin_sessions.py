"""Holds sessions in jails beside the router."""

import asyncio
import contextlib
import marshal
import socket
from collections.abc import AsyncIterator

from grpo_api.sessions import Call, Execute
from grpo_sandbox.jail.job import MIB, CannotIsolateError, JailError
from grpo_sandbox.jail.session import messages, probe
from grpo_sandbox.jail.session.host import KEEPER_SECONDS, Host, patience_seconds, reply_of
from grpo_sandbox.jail.session.messages import Limits, Reply, Request
from grpo_sandbox.providers.builtin import Builtin, MemoryBudget
from grpo_sandbox.providers.sessions import Done, FullError, OnQueue, keeper_answer, keeper_request

# Several, since commands often sleep. Few enough that each gets a tenth of a core beside a graded program.
_COMMANDS_PER_WORKER = 4


class _Session:
    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        turns: asyncio.Semaphore,
        memory: MemoryBudget,
        limit: int,
    ) -> None:
        self._reader, self._writer = reader, writer
        self._turns = turns
        self._memory = memory
        self._limit = limit
        self._kept_bytes = 0

    async def call(self, call: Call, on_queue: OnQueue) -> Done:
        """A command waits for a turn on the cores, and for the memory that the session may still take."""
        request = keeper_request(call)
        if not isinstance(call, Execute):
            return keeper_answer(call, await self._ask(request))
        growth = max(0, self._limit - self._kept_bytes)
        if is_queued := self._turns.locked() or self._memory.would_wait(growth):
            await on_queue(True)
        async with self._turns, self._memory.hold(growth) as room:
            if is_queued:
                await on_queue(False)
            # Past the ceiling the kernel would end a process, which might be a neighbour's.
            reply = await self._ask(request._replace(ceiling_bytes=self._kept_bytes + room))
        if reply.lacks_room:
            raise JailError(
                f"its sessions together hold over {self._memory.total // MIB} MiB: give it more memory, or "
                "lower sandbox.sessions.perReplica"
            )
        return keeper_answer(call, reply)

    async def _ask(self, request: Request) -> Reply:
        self._writer.write(messages.frame(request))
        reply = await self.receive(patience_seconds(request))
        self._keep(reply.kept_bytes)
        return reply

    def _keep(self, amount: int) -> None:
        self._memory.keep(amount - self._kept_bytes)
        self._kept_bytes = amount

    async def receive(self, seconds: float) -> Reply:
        try:
            async with asyncio.timeout(seconds):
                [size] = messages.HEADER.unpack(await self._reader.readexactly(messages.HEADER.size))
                return reply_of(marshal.loads(await self._reader.readexactly(size)))
        except TimeoutError:
            raise JailError(f"the session's keeper did not answer in {seconds:.0f} s") from None
        except (asyncio.IncompleteReadError, OSError):
            raise JailError("the session's keeper ended") from None

    async def close(self) -> None:
        try:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(KEEPER_SECONDS):
                    self._writer.write_eof()
                    await self._reader.read()
        finally:
            self._writer.transport.abort()
            self._keep(0)


class BuiltinSessions:
    """Shares the memory of the provider that grades, which must have started."""

    def __init__(self, grader: Builtin, limits: Limits, capacity: int) -> None:
        self.capacity = capacity
        self._grader = grader
        self._limits = limits
        self._turns = asyncio.Semaphore(_COMMANDS_PER_WORKER * grader.workers)
        self._host: Host | None = None
        self._starting = asyncio.Lock()

    async def start(self) -> None:
        await self._verified_host()

    async def _verified_host(self) -> Host:
        async with self._starting:
            if self._host is None:
                if self._limits.memory_bytes > (total := self._grader.memory.total):
                    raise CannotIsolateError(
                        f"a session may use {self._limits.memory_bytes // MIB} MiB, but the router has "
                        f"{total // MIB} for programs: give it more memory, or lower "
                        "sandbox.sessions.memoryMib"
                    )
                host = Host(self._limits, self._grader.landlock_abi)
                try:
                    await asyncio.to_thread(probe.verify, host)
                except JailError:
                    host.close()
                    raise
                self._host = host
            return self._host

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[_Session]:
        host, memory = await self._verified_host(), self._grader.memory
        # The other half is for the sessions that are open to grow into, and for graded programs.
        if memory.kept > memory.total // 2:
            raise FullError("its sessions hold half of its memory")
        reader, writer = await asyncio.open_unix_connection(sock=_connect(host))
        session = _Session(reader, writer, self._turns, memory, self._limits.memory_bytes)
        try:
            await session.receive(KEEPER_SECONDS)
            yield session
        finally:
            await session.close()

    async def close(self) -> None:
        if self._host:
            self._host.close()


def _connect(host: Host) -> socket.socket:
    try:
        return host.connect()
    except BlockingIOError:
        raise FullError("many sessions are starting") from None
    except OSError as error:
        raise JailError(f"no session could start: {error}") from error
