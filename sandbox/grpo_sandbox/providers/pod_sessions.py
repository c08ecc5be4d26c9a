"""Holds each session in a pod of its own, whose first process is `grpo_sandbox.pod.server`."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from pydantic import TypeAdapter

from grpo_api.session_pods import MAX_MESSAGE_CHARS, TICKET_CHARS, PodState, is_image_name
from grpo_api.sessions import MAX_FILE_BYTES, MAX_MESSAGE_BYTES, MAX_OUTPUT_BYTES, Call
from grpo_sandbox.jail.job import CannotIsolateError, JailError
from grpo_sandbox.jail.session.messages import Excess, Reply
from grpo_sandbox.pod.link import from_line, keep_alive, to_line
from grpo_sandbox.providers.pod_pool import ENDED, Pod, PodPool
from grpo_sandbox.providers.sessions import (
    BadImageError,
    Done,
    FullError,
    OnQueue,
    keeper_answer,
    keeper_request,
)

OnWait = Callable[[str], Awaitable[None]]

_REPLY = TypeAdapter(Reply)
_GREETING_SECONDS = 30
# How long a pod may take over anything but a command, and the operator to say how a pod has ended.
_ANSWER_SECONDS = 120
_VERDICT_SECONDS = 45
# An obstacle that lasts this long, while no pod is at work, is an outage.
_OBSTACLE_SECONDS = 20
_RUINS: dict[str, tuple[Excess, str]] = {
    "OutOfMemory": ("memory", "its commands ran it out of memory"),
    "OutOfDisk": ("disk", "its commands filled its disk"),
}


class _Link:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def ask(self, fields: dict[str, Any], seconds: float) -> Reply:
        """Raises OSError if the pod is gone or silent, or makes no sense."""
        async with asyncio.timeout(seconds):
            self._writer.write(to_line(fields))
            try:
                return _REPLY.validate_python(from_line(await self._reader.readuntil()))
            except (EOFError, ValueError, TypeError, RecursionError, asyncio.LimitOverrunError):
                raise ConnectionError from None

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._reader.exception())

    def close(self) -> None:
        self._writer.transport.abort()


class _Session:
    def __init__(self, pod: Pod, pool: PodPool) -> None:
        self._pod, self._pool = pod, pool
        self._has_executed = False
        self._ruin: Reply | None = None

    async def call(self, call: Call, on_queue: OnQueue) -> Done:
        """A pod that its own commands have destroyed is no outage, or a model could escape a low reward."""
        request = keeper_request(call)
        self._has_executed |= request.kind in ("Shell", "Python")
        if self._ruin is None:
            try:
                reply = await self._pod.link.ask(request._asdict(), request.seconds + _ANSWER_SECONDS)
            except OSError:
                await on_queue(True)
                self._ruin = await self._find_ruin()
                await on_queue(False)
            else:
                return keeper_answer(call, reply)
        return keeper_answer(call, self._ruin)

    async def _find_ruin(self) -> Reply:
        """Waits for the kubelet's word on the pod. Raises JailError unless that blames the session."""
        self._pod.link.close()
        deadline, fresh = time.monotonic() + _VERDICT_SECONDS, self._pool.reports + 1
        while time.monotonic() < deadline:
            state = self._pod.state
            if state and state.state in _RUINS and self._has_executed:
                exceeded, cause = _RUINS[state.state]
                note = f"[The session has ended, and its files are lost: {cause}.]\n"
                return Reply(note.encode(), exceeded=exceeded, error="EIO")
            if state and state.state in ENDED:
                raise JailError(f"its pod is lost. {state.message}")
            if state is None and self._pool.reports > fresh:
                raise JailError("its pod was deleted")
            await asyncio.sleep(0.1)
        raise JailError("its pod does not answer")


class PodSessions:
    def __init__(self, pool: PodPool, *, has_network: bool) -> None:
        self.pool, self.capacity, self.default_image = pool, pool.capacity, pool.default_image
        self._terms = {
            "has_network": has_network,
            "output_bytes": MAX_OUTPUT_BYTES,
            "file_bytes": MAX_FILE_BYTES,
        }
        self._is_draining = False
        self._changed = asyncio.Event()
        pool.on_change = self._wake_waiters

    def _wake_waiters(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def listen(self, host: str, port: int) -> asyncio.Server:
        return await asyncio.start_server(self._greet, host, port, limit=MAX_MESSAGE_BYTES, backlog=1024)

    def drain(self) -> None:
        self._is_draining, self.pool.warm = True, 0
        self._wake_waiters()

    async def _greet(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        link, pod = _Link(reader, writer), None
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(_GREETING_SECONDS):
                pod = self.pool.redeem(await reader.readexactly(TICKET_CHARS))
        if pod is None:
            link.close()
            return
        pod.link = link
        try:
            keep_alive(writer.get_extra_info("socket"))
            flaw = (await link.ask(self._terms, _GREETING_SECONDS)).error
        except OSError:
            self.pool.fail(pod, PodState(state="Lost", message="A pod connected, and then ended."))
            return
        if flaw:
            self.pool.fail(pod, PodState(state="BadImage", message=flaw[:MAX_MESSAGE_CHARS]))
        else:
            self.pool.admit(pod)

    @contextlib.asynccontextmanager
    async def open(self, image: str, on_wait: OnWait) -> AsyncIterator[_Session]:
        """Raises as other providers do, or BadImageError. `on_wait` is called while a pod starts."""
        if not is_image_name(image):
            raise BadImageError(f"{image!r:.80} is not the name of an image")
        self.pool.waiting[image] += 1
        try:
            pod = await self._wait_for_pod(image, on_wait)
        finally:
            self.pool.waiting -= {image: 1}
        try:
            yield _Session(pod, self.pool)
        finally:
            self.pool.drop(pod)

    def _take(self, image: str) -> Pod | None:
        while (pod := self.pool.take(image)) and not pod.link.is_open:
            self.pool.drop(pod)
        return pod

    async def _wait_for_pod(self, image: str, on_wait: OnWait) -> Pod:
        unhindered_at = time.monotonic()
        while not (pod := self._take(image)):
            obstacle = self.pool.obstacle(image)
            if self._is_draining:
                raise FullError("this replica is shutting down")
            if obstacle and obstacle.state == "BadImage":
                raise BadImageError(f"the image {image} cannot hold one: {obstacle.message}")
            if obstacle and obstacle.state == "Refused":
                raise CannotIsolateError(obstacle.message)
            if obstacle is None or self.pool.is_any_taken:
                unhindered_at = time.monotonic()
            elif time.monotonic() - unhindered_at > _OBSTACLE_SECONDS:
                raise JailError(f"no pod starts. {obstacle.message}")
            await on_wait(obstacle.message if obstacle else f"A pod of {image} is starting.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)
        return pod
