"""What ranks, rank 0's roster and the servers' gates say to each other, and how they prove who they are.

each rank's Router --> Gate --> vLLM
        |               |
        `--> Roster <---'        on rank 0
"""

import hmac
from collections.abc import Iterable
from typing import Literal

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel
from yarl import URL

COMPLETIONS_PATH = "/v1/completions"
SERVERS_PATH = "/servers"
RELEASES_PATH = "/releases"

VERSION_HEADER = "X-Policy-Version"
"""In a request, the oldest weights that may answer. In the answer, those that did."""

HTTP_ERRORS = (aiohttp.ClientError, ConnectionError, TimeoutError)
SHORT_WAIT = aiohttp.ClientTimeout(total=10)
_MAX_REQUEST_BYTES = 64 * 2**20
_CONNECT_SECONDS = 10

State = Literal["starting", "serving", "stuck", "wrong", "broken", "leaving"]
GIVEN_UP: tuple[State, ...] = ("wrong", "broken")
"""A server that disagrees with the learner, and one that cannot load its weights at all."""


class Release(BaseModel, frozen=True, ser_json_inf_nan="constants"):
    """One version of the learner's weights, with all that a gate needs in order to load and check it."""

    version: int
    probe_ids: list[int]
    probe_logprobs: list[float]
    """The learner's, for each of `probe_ids` but the first."""
    gap_limit: float
    interrupts: bool
    """Whether requests under way are cut short for it. If not, they end first."""
    is_for_cpu: bool
    timeout_seconds: int


class ServerReport(BaseModel, frozen=True):
    """A gate's heartbeat."""

    id: str
    """It is new for each process."""
    url: str
    state: State = "starting"
    problem: str = ""
    version: int | None = None
    requests: int = 0
    tokens: float = 0
    """A count that moves while vLLM works."""
    seconds: float = 0
    """For which it has been serving."""
    idle_seconds: float = 0


class Listing(BaseModel, frozen=True):
    """The roster's answer to a router."""

    servers: list[ServerReport] = []
    last_problem: str = ""
    """Why the server that was lost last is gone."""
    mismatch: str | None = None
    """It is set if servers keep disagreeing with the learner, and none has ever agreed."""


def session_with(token: str, timeout_seconds: float | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=timeout_seconds, sock_connect=_CONNECT_SECONDS),
        headers={"Authorization": f"Bearer {token}"},
    )


async def listen(
    routes: Iterable[web.AbstractRouteDef], token: str, host: str, port: int = 0
) -> tuple[web.AppRunner, str]:
    """Starts a server that refuses every request without the token. Returns it, and its URL."""

    @web.middleware
    async def require_token(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        return await handler(request)

    if not token:
        raise ValueError("The token of the run's servers is empty.")
    app = web.Application(middlewares=[require_token], client_max_size=_MAX_REQUEST_BYTES)
    app.add_routes(routes)
    # A request that its sender has given up must stop taking vLLM's time.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    return runner, str(URL.build(scheme="http", host=host, port=runner.addresses[0][1]))
