"""Serves sessions over WebSockets, by the protocol in `grpo_api.sessions`."""

import asyncio
import contextlib
import gc
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from aiohttp import WSMessage, WSMsgType, web
from pydantic import ValidationError

from grpo_api.grading import HEARTBEAT_SECONDS
from grpo_api.sessions import (
    CALL,
    MAX_MESSAGE_BYTES,
    Answer,
    Call,
    Ended,
    Executed,
    Opened,
    Queued,
    Reason,
    Started,
)
from grpo_sandbox import metrics
from grpo_sandbox.jail.job import CannotIsolateError, JailError
from grpo_sandbox.problems import first_problem
from grpo_sandbox.providers.pod_sessions import PodSessions
from grpo_sandbox.providers.sessions import BadImageError, Done, FullError, OnQueue, Session, SessionProvider

logger = logging.getLogger(__name__)

_MOST_QUEUED = 8192
_SESSIONS_PER_COLLECTION = 32


def _queue_seconds(queued: int) -> float:
    """How long a client waits for a place before it is sent off to try another replica.

    It grows with the queue, since thousands that came back every few seconds would keep the router busy.
    """
    return 2 + queued / 20 if queued <= _MOST_QUEUED else 0


class _EndedError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        self.answer = Ended(reason=reason, message=message)


class _ClientLeftError(Exception):
    """The client has closed the session, or is gone."""


class _Places:
    """Lets a number of sessions in, and queues the rest."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.queued = 0
        self._free = asyncio.Semaphore(capacity)
        self._draining = False

    def drain(self) -> None:
        self._draining = True
        # Each client in the queue takes this place in turn, and is sent off.
        self._free.release()

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        self._refuse_if_draining()
        self.queued += 1
        try:
            async with asyncio.timeout(_queue_seconds(self.queued)):
                await self._free.acquire()
        except TimeoutError:
            raise FullError(f"all its {self.capacity} slots are taken") from None
        finally:
            self.queued -= 1
        try:
            self._refuse_if_draining()
            yield
        finally:
            self._free.release()

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise _EndedError("Draining", "this replica is shutting down")


class Sessions:
    def __init__(self, provider: SessionProvider, pods: PodSessions | None, idle_seconds: float) -> None:
        self._provider = provider
        self._pods = pods
        self._idle_seconds = idle_seconds
        self._places = _Places(provider.capacity)
        self._places_in_pods = _Places(pods.capacity if pods else 0)
        self._conversations: set[asyncio.Task[None]] = set()
        self._ended = 0
        """Since the last collection of garbage."""
        metrics.SESSION_SLOTS.set(self._places.capacity + self._places_in_pods.capacity)
        metrics.QUEUED_SESSIONS.set_function(lambda: self._places.queued + self._places_in_pods.queued)

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(autoclose=False, compress=False, max_msg_size=MAX_MESSAGE_BYTES)
        await socket.prepare(request)
        image = request.query.get("image", self._pods.default_image if self._pods else "")
        conversation = asyncio.create_task(self._converse(socket, image))
        self._conversations.add(conversation)
        conversation.add_done_callback(self._forget)
        # A lost connection cancels this handler, which must not cut short the clearing up.
        await asyncio.shield(conversation)
        return socket

    def _forget(self, conversation: asyncio.Task[None]) -> None:
        self._conversations.discard(conversation)
        self._ended += 1
        # asyncio leaves a cycle for each connection, which Python would keep for thousands of sessions.
        if self._ended >= max(_SESSIONS_PER_COLLECTION, len(self._conversations)):
            self._ended = 0
            gc.collect()

    async def drain(self) -> None:
        """Opens no more, and returns when those that are open have closed."""
        self._places.drain()
        self._places_in_pods.drain()
        if self._pods:
            self._pods.drain()
        while self._conversations:
            await asyncio.wait(self._conversations)

    async def close(self) -> None:
        for conversation in self._conversations:
            conversation.cancel()
        await self.drain()
        await self._provider.close()

    async def _converse(self, socket: web.WebSocketResponse, image: str) -> None:
        heartbeat = asyncio.create_task(_beat(socket))
        ending: Ended | None = None
        try:
            with contextlib.suppress(_ClientLeftError):
                async with self._opened(socket, image) as session:
                    with contextlib.suppress(_ClientLeftError, ConnectionError):
                        await self._answer_calls(socket, session)
        except _EndedError as error:
            ending = error.answer
        except FullError as error:
            ending = Ended(reason="Full", message=str(error))
        except BadImageError as error:
            ending = Ended(reason="BadImage", message=str(error))
        except CannotIsolateError as error:
            ending = Ended(reason="Unsupported", message=str(error))
        except JailError as error:
            logger.warning("A session is lost: %s", error)
            ending = Ended(reason="Outage", message=str(error))
        finally:
            heartbeat.cancel()
        metrics.SESSIONS_ENDED.labels(ending.reason if ending else "Closed").inc()
        with contextlib.suppress(ConnectionError, TimeoutError):
            async with asyncio.timeout(HEARTBEAT_SECONDS):
                if ending:
                    await _send(socket, ending)
                await socket.close()

    def _opener(self, socket: web.WebSocketResponse, image: str) -> AbstractAsyncContextManager[Session]:
        async def on_wait(reason: str) -> None:
            try:
                await _send(socket, Queued(message=f"Episodes wait for session pods. {reason}"))
            except ConnectionError:
                raise _ClientLeftError from None

        if not image:
            return self._provider.open()
        if self._pods is None:
            raise CannotIsolateError(
                "a session from an image needs a pod, and this router gets none. Set spec.sandbox.pods, if "
                "only to {}, and run it on a cluster"
            )
        return self._pods.open(image, on_wait)

    @contextlib.asynccontextmanager
    async def _opened(self, socket: web.WebSocketResponse, image: str) -> AsyncIterator[Session]:
        opener = self._opener(socket, image)
        async with (self._places_in_pods if image else self._places).take():
            began = time.monotonic()
            with metrics.SESSIONS.track_inprogress():
                async with opener as session:
                    metrics.SESSION_OPEN_SECONDS.observe(time.monotonic() - began)
                    yield session

    async def _answer_calls(self, socket: web.WebSocketResponse, session: Session) -> None:
        async def on_queue(is_queued: bool) -> None:
            await _send(socket, Queued() if is_queued else Started())

        answer: Answer = Opened()
        # The socket is read during a call too, so that a client that leaves ends the call at once.
        incoming = asyncio.create_task(socket.receive())
        try:
            while True:
                try:
                    async with asyncio.timeout(self._idle_seconds):
                        await _send(socket, answer)
                        # An answer or a call can hold a whole file, which an idle session must not keep.
                        del answer
                        call = _parse(await incoming)
                except TimeoutError:
                    raise _EndedError("Expired", f"it had no call for {self._idle_seconds:g} s") from None
                incoming = asyncio.create_task(socket.receive())
                answer = await _perform(session, call, incoming, on_queue)
                del call
        finally:
            incoming.cancel()
            await asyncio.gather(incoming, return_exceptions=True)


async def _perform(
    session: Session, call: Call, incoming: asyncio.Task[WSMessage], on_queue: OnQueue
) -> Done:
    began = time.monotonic()
    work = asyncio.create_task(session.call(call, on_queue))
    try:
        await asyncio.wait([work, incoming], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            _parse(incoming.result())
            raise _EndedError("BadCall", "a call came before the answer to the last one")
    finally:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
    answer = work.result()
    exceeded = answer.exceeded if isinstance(answer, Executed) else None
    metrics.SESSION_CALLS.labels(call.kind, exceeded or "none").inc()
    metrics.SESSION_CALL_SECONDS.observe(time.monotonic() - began)
    return answer


def _parse(message: WSMessage) -> Call:
    if message.type not in (WSMsgType.TEXT, WSMsgType.BINARY):
        raise _ClientLeftError
    try:
        return CALL.validate_json(message.data)
    except ValidationError as error:
        raise _EndedError("BadCall", first_problem(error, "call")) from None


async def _send(socket: web.WebSocketResponse, answer: Answer) -> None:
    await socket.send_str(answer.model_dump_json())


async def _beat(socket: web.WebSocketResponse) -> None:
    """A pong needs no reply, so a client that is busy elsewhere keeps its session."""
    with contextlib.suppress(ConnectionError):
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await socket.pong()
