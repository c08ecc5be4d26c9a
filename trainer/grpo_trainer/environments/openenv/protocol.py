"""OpenEnv's protocol: descriptions over HTTP, and one WebSocket for each session."""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from typing import Any

import aiohttp
from pydantic import BaseModel, ValidationError

from grpo_api.base import Json
from grpo_api.errors import Outage
from grpo_api.service_keys import KeyName
from grpo_trainer.core.errors import RewardError

_CONNECT_SECONDS, _REQUEST_SECONDS, _CLOSE_SECONDS = 10, 60, 5
# A server that leaves a ping unanswered for half of this is lost.
_HEARTBEAT_SECONDS = 40
_MAX_MESSAGE_BYTES = 64 * 2**20


class Message(BaseModel):
    type: str
    data: dict[str, Any]

    @property
    def error_code(self) -> str | None:
        return str(self.data.get("code")) if self.type == "error" else None


class Client:
    """All of it runs on one event loop. It raises Outage if another try may help, and else RewardError."""

    def __init__(self, url: str, token: str | None) -> None:
        self.url = url.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._http: aiohttp.ClientSession | None = None

    def _session(self) -> aiohttp.ClientSession:
        self._http = self._http or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=_REQUEST_SECONDS, sock_connect=_CONNECT_SECONDS),
        )
        return self._http

    def lost(self, cause: str) -> Outage:
        return Outage(f"the OpenEnv server at {self.url} {cause}")

    def _misplaced(self, cause: str) -> RewardError:
        return RewardError(
            f"url: {self.url} {cause}. Give the root of an OpenEnv server; a proxy must pass WebSockets"
        )

    def _refusal(self, status: int, path: str) -> Exception:
        if status in (408, 429) or status >= 500:
            return self.lost(f"answered {status}")
        if status in (401, 403):
            return RewardError(
                f"secretName: {self.url} answered {status} to {path}. Name a Secret that holds its token "
                f"under {KeyName.OPENENV}"
            )
        return self._misplaced(f"answered {status} to {path}")

    @contextlib.contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        # The library's errors hold the request's headers, and so the token. They are not chained.
        try:
            yield
        except aiohttp.InvalidURL:
            raise self._misplaced("is no address") from None
        except aiohttp.ClientResponseError as error:
            raise self._refusal(error.status, path) from None
        except (aiohttp.ClientError, OSError) as error:
            raise self.lost(f"cannot be reached ({str(error) or 'no answer in time'})") from None

    async def get(self, path: str) -> Json:
        with self._explaining(path):
            async with self._session().get(self.url + path, raise_for_status=True) as response:
                body = await response.read()
        with contextlib.suppress(ValueError):
            if isinstance(document := json.loads(body), dict):
                return document
        raise self._misplaced(f"gave no JSON object for {path}")

    async def connect(self) -> aiohttp.ClientWebSocketResponse:
        with self._explaining("/ws"):
            return await self._session().ws_connect(
                f"{self.url}/ws", heartbeat=_HEARTBEAT_SECONDS, max_msg_size=_MAX_MESSAGE_BYTES
            )

    async def close(self) -> None:
        if self._http:
            await self._http.close()


class Connection:
    """A session, which has an environment of its own for as long as its WebSocket is open."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._inbox = asyncio.Queue[str | None]()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._reader: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._socket = await self._client.connect()
        self._reader = asyncio.create_task(self._read(self._socket))

    async def _read(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        """It reads while the model writes too, since a server drops a client that answers no pings."""
        try:
            async for frame in socket:
                if frame.type == aiohttp.WSMsgType.TEXT:
                    self._inbox.put_nowait(frame.data)
        finally:
            self._inbox.put_nowait(None)

    async def _send(self, message: Json) -> None:
        assert self._socket
        # If the server has ended the session, its reason may still be there to read.
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            await self._socket.send_json(message)

    async def ask(self, message: Json, seconds: float | None) -> Message:
        try:
            async with asyncio.timeout(seconds):
                await self._send(message)
                text = await self._inbox.get()
        except TimeoutError:
            raise self._client.lost(f"did not answer a {message['type']} in {seconds} s") from None
        if text is None:
            self._inbox.put_nowait(None)
            raise self._client.lost("was lost during an episode")
        try:
            return Message.model_validate_json(text)
        except ValidationError:
            raise self._client.lost("gave an answer that cannot be read") from None

    async def close(self) -> None:
        """The server frees the session's place before it hangs up, so that is waited for."""
        if not (self._socket and self._reader):
            return
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._send({"type": "close"})
                    await self._reader
        finally:
            await self._socket.close()
