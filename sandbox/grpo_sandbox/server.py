"""The router's HTTP interface: who is let in, how much, and until when."""

import asyncio
import contextlib
import hmac
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from aiohttp import BasicAuth, web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError

from grpo_api.grading import GRADE_PATH, HEARTBEAT_SECONDS, MAX_REQUEST_BYTES, MIB, Refusal
from grpo_api.session_pods import ORDERS_PATH, PodReport
from grpo_api.sessions import SESSION_PATH
from grpo_sandbox import metrics
from grpo_sandbox.dispatch import Batch, Dispatcher
from grpo_sandbox.jail.job import JailError
from grpo_sandbox.open_r1 import ScriptBatch, execute_batch
from grpo_sandbox.problems import first_problem
from grpo_sandbox.providers import Provider
from grpo_sandbox.providers.pod_pool import PodPool
from grpo_sandbox.sessions import Sessions

logger = logging.getLogger(__name__)

T = TypeVar("T")
_JSON = "application/json"
_BODY_SECONDS = 120


@dataclass(frozen=True)
class Admission:
    """A request is let in while both figures are below their bound, so a large one is never starved."""

    token: str | None
    queued_programs: int
    request_bytes: int
    operator_token: str | None


class _RefusedError(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        self.status = status
        self.message = message
        self.headers = headers


class Server:
    def __init__(
        self, provider: Provider, sessions: Sessions, admission: Admission, pods: PodPool | None
    ) -> None:
        self._pods = pods
        self._sessions = sessions
        self._provider = provider
        self._dispatcher = Dispatcher(provider)
        self._admission = admission
        self._requests = 0
        self._request_bytes = 0
        self._draining = False
        self._quiet = asyncio.Event()
        metrics.REQUEST_BYTES.set_function(lambda: self._request_bytes)
        self.app = web.Application(middlewares=[_refuse_and_count])
        self.app.add_routes(
            [
                web.post(GRADE_PATH, self._grade),
                web.post("/execute_batch", self._execute_batch),
                web.get(SESSION_PATH, self._session),
                web.post(ORDERS_PATH, self._pod_orders),
                web.get("/healthz", _alive),
                web.get("/readyz", self._ready),
                # The name under which open-r1's scripts look for the router.
                web.get("/health", self._ready),
                web.get("/metrics", _metrics),
            ]
        )

    async def drain(self) -> None:
        """Refuses new requests, and returns when those in progress are answered and the sessions closed."""
        self._draining = True
        await self._sessions.drain()
        while self._requests:
            self._quiet.clear()
            await self._quiet.wait()

    def _refuse_if_draining(self) -> None:
        if self._draining:
            raise _RefusedError(503, "This replica is shutting down.", {"Retry-After": "1"})

    async def _ready(self, request: web.Request) -> web.Response:
        self._refuse_if_draining()
        try:
            await self._provider.check()
        except JailError as error:
            raise _RefusedError(503, f"Programs cannot run: {error}") from error
        return await _alive(request)

    async def _grade(self, request: web.Request) -> web.StreamResponse:
        with self._admit(request):
            batch = await self._read(request, Batch.parse)
            return await _answer(request, self._dispatcher.grade(batch), b'{"grades":[%b]}')

    async def _execute_batch(self, request: web.Request) -> web.StreamResponse:
        with self._admit(request):
            batch = await self._read(request, ScriptBatch.model_validate_json)
            return await _answer(request, execute_batch(self._dispatcher, batch), b"[%b]")

    async def _session(self, request: web.Request) -> web.StreamResponse:
        _require_token(request, self._admission.token)
        # Browsers let any page open a WebSocket, also to a router on loopback that has no token.
        if "Origin" in request.headers:
            raise _RefusedError(403, "A web page may not open a session.")
        return await self._sessions.serve(request)

    async def _pod_orders(self, request: web.Request) -> web.StreamResponse:
        if self._pods is None:
            raise _RefusedError(404, "This router has no sessions in pods.")
        _require_token(request, self._admission.operator_token)
        report = await _read_body(request, PodReport.model_validate_json)
        return web.json_response(text=self._pods.exchange(report).model_dump_json())

    @contextlib.contextmanager
    def _admit(self, request: web.Request) -> Iterator[None]:
        """Decides from the headers alone, so that a refused body is never held in memory."""
        _require_token(request, self._admission.token)
        self._refuse_if_draining()
        if request.content_type != _JSON or "Content-Encoding" in request.headers:
            raise _RefusedError(415, f"Send {_JSON}, not compressed.")
        if (size := request.content_length) is None:
            raise _RefusedError(400, "Send a Content-Length.")
        if size > MAX_REQUEST_BYTES:
            raise _RefusedError(413, f"A request may have {MAX_REQUEST_BYTES // MIB} MiB. Split it.")
        if self._request_bytes >= self._admission.request_bytes:
            raise self._full()
        self._refuse_if_queue_is_full()
        self._requests += 1
        self._request_bytes += size
        try:
            yield
        finally:
            self._requests -= 1
            self._request_bytes -= size
            self._quiet.set()

    def _full(self) -> _RefusedError:
        seconds = self._dispatcher.retry_after_seconds()
        return _RefusedError(429, "The queue is full.", {"Retry-After": str(seconds)})

    def _refuse_if_queue_is_full(self) -> None:
        if self._dispatcher.unfinished >= self._admission.queued_programs:
            raise self._full()

    async def _read(self, request: web.Request, parse: Callable[[bytes], T]) -> T:
        parsed = await _read_body(request, parse)
        # Others may have filled it while this body was on its way.
        self._refuse_if_queue_is_full()
        return parsed


async def _read_body(request: web.Request, parse: Callable[[bytes], T]) -> T:
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            body = await request.content.read()
        return parse(body) if len(body) < MIB else await asyncio.to_thread(parse, body)
    except TimeoutError:
        raise _RefusedError(408, f"The body did not arrive in {_BODY_SECONDS} s.") from None
    except ValidationError as error:
        raise _RefusedError(400, first_problem(error, "body")) from None


def _require_token(request: web.Request, token: str | None) -> None:
    if not _is_authorized(request, token):
        raise _RefusedError(401, "The token is missing or wrong.", {"WWW-Authenticate": "Bearer"})


def _is_authorized(request: web.Request, token: str | None) -> bool:
    """The token comes as a bearer token or, from a URL with `user:TOKEN@`, as a password."""
    if token is None:
        return True
    header = request.headers.get("Authorization", "")
    scheme, _, given = header.partition(" ")
    if scheme.lower() != "bearer":
        try:
            given = BasicAuth.decode(header).password
        except ValueError:
            return False
    return hmac.compare_digest(given.encode(errors="replace"), token.encode())


async def _answer(
    request: web.Request, items: asyncio.Future[list[bytes]], template: bytes
) -> web.StreamResponse:
    """Sends newlines until the items are ready. Returns when the reply is out, so a drain waits for that."""
    response = web.StreamResponse(headers={"Content-Type": _JSON})
    try:
        with contextlib.suppress(ConnectionError):
            while not (await asyncio.wait([items], timeout=HEARTBEAT_SECONDS))[0]:
                await response.prepare(request)
                await response.write(b"\n")
            body = template % b",".join(items.result())
            await response.prepare(request)
            await response.write_eof(body)
        return response
    finally:
        if items.cancel():
            # Collects the cancellation, which asyncio would log as an error that nobody saw.
            items.add_done_callback(asyncio.Future.exception)


@web.middleware
async def _refuse_and_count(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        response = await handler(request)
    except _RefusedError as error:
        response = _refusal(error.status, error.message, error.headers)
    except web.HTTPException as error:
        return _refusal(error.status, f"{error.reason}. Programs are graded by POST {GRADE_PATH}.")
    except Exception:
        metrics.REQUESTS.labels(request.path, 500).inc()
        raise
    if request.method == "POST":
        metrics.REQUESTS.labels(request.path, response.status).inc()
    return response


def _refusal(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    response = web.json_response(
        text=Refusal(message=message).model_dump_json(), status=status, headers=headers
    )
    if status in (429, 503):
        # A Service picks a replica for each connection, so the retry may find one with room.
        response.force_close()
    return response


async def _alive(_: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


async def _metrics(_: web.Request) -> web.Response:
    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})
