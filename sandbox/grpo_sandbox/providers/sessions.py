"""Where sessions run."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from grpo_api.sessions import Call, EndProcesses, Execute, Executed, FileError, Moved, Write
from grpo_sandbox.jail.session.messages import Reply, Request

Done = Executed | Moved | FileError
OnQueue = Callable[[bool], Awaitable[None]]
"""It gets True when a call begins to wait for its neighbours, and False when the call then starts."""


class FullError(Exception):
    """There is no room for another session now. This is no outage."""


class BadImageError(Exception):
    """No session can start from this image."""


class Session(Protocol):
    async def call(self, call: Call, on_queue: OnQueue) -> Done:
        """One at a time. Raises `JailError` if the session is lost, and never for what a command does."""


class SessionProvider(Protocol):
    """The jail or E2B. Pods give the same `Session`, but their `open` takes an image."""

    capacity: int
    """How many sessions may be open."""

    async def start(self) -> None:
        """Raises `CannotIsolateError` if this provider can never hold a session safely."""

    def open(self) -> AbstractAsyncContextManager[Session]:
        """Leaving it ends all that the session has. Raises as `start` does, `JailError` or `FullError`."""

    async def close(self) -> None:
        """Called when no session is open."""


def keeper_request(call: Call) -> Request:
    if isinstance(call, EndProcesses):
        return Request(call.kind)
    if isinstance(call, Execute):
        return Request(call.kind, call.source, seconds=call.timeout_seconds)
    return Request(call.kind, call.path, call.content if isinstance(call, Write) else b"")


def keeper_answer(call: Call, reply: Reply) -> Done:
    if isinstance(call, Execute):
        output = reply.data.decode(errors="replace")
        return Executed(
            output=output, exit_code=reply.exit_code, exceeded=reply.exceeded, is_cut=reply.is_cut
        )
    return FileError(code=reply.error) if reply.error else Moved(content=reply.data)
