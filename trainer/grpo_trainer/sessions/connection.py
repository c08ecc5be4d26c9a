"""One WebSocket to the sandbox router, by the protocol in `grpo_api.sessions`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import aiohttp
from pydantic import ValidationError

from grpo_api.sessions import (
    ANSWER,
    MAX_MESSAGE_BYTES,
    SESSION_PATH,
    Answer,
    Call,
    Ended,
    Queued,
    Reason,
    Started,
)
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.rewards.code.router import CONNECT_SECONDS, SILENCE_SECONDS, Router
from grpo_trainer.runtime.playing_now import waiting

_CLOSE_SECONDS = 10


class SessionLost(SandboxUnavailable):
    """The router or the session is gone, through no fault of the model."""


class RouterFull(SessionLost):
    """The replica has no room for another session."""


class BadImage(RewardError):
    """No session can start from this image. That is the fault of the task that names it."""


_ERRORS: dict[Reason, type[RewardError]] = {
    "Full": RouterFull,
    "BadImage": BadImage,
    "Unsupported": RewardError,
    "BadCall": RewardError,
}


class Connection:
    def __init__(self, url: str, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._url = url
        self._socket = socket
        self._turn = asyncio.Lock()
        self._is_answer_due = False
        self._wait_reason: str | None = None
        self._loss: RewardError | None = None

    async def call(self, call: Call) -> Answer:
        async with self._turn:
            if self._is_answer_due:
                # Its caller was cancelled.
                await self.receive()
            if self._loss:
                raise type(self._loss)(str(self._loss))
            self._is_answer_due = True
            # If the router has ended the session, its reason may still be there to read.
            with contextlib.suppress(aiohttp.ClientError, ConnectionError):
                try:
                    async with asyncio.timeout(2 * SILENCE_SECONDS):
                        await self._socket.send_str(call.model_dump_json())
                except TimeoutError:
                    raise self._lose("it takes no data") from None
            return await self.receive()

    async def receive(self) -> Answer:
        """While the router has the call queued, the episode's clock stands still."""
        while True:
            with waiting(self._wait_reason) if self._wait_reason else contextlib.nullcontext():
                answer = await self._next_message()
            self._wait_reason = answer.message if isinstance(answer, Queued) else None
            if not isinstance(answer, Queued | Started):
                self._is_answer_due = False
                return answer

    async def _next_message(self) -> Answer:
        try:
            while (message := await self._socket.receive(SILENCE_SECONDS)).type == aiohttp.WSMsgType.PONG:
                pass
        except TimeoutError:
            raise self._lose(f"it was silent for {SILENCE_SECONDS} s") from None
        if message.type != aiohttp.WSMsgType.TEXT:
            raise self._lose("the connection was lost")
        try:
            answer = ANSWER.validate_json(message.data)
        except ValidationError:
            raise self._lose("its answer cannot be read") from None
        if isinstance(answer, Ended):
            raise self._lose(answer.message, _ERRORS.get(answer.reason, SessionLost))
        return answer

    def _lose(self, cause: str, kind: type[RewardError] = SessionLost) -> RewardError:
        self._is_answer_due = False
        self._loss = kind(f"the sandbox router at {self._url} has no session for this episode: {cause}")
        return self._loss

    async def close(self) -> None:
        """Waits until the router has cleared up, unless the session was lost or a call was ever cancelled.

        The router clears up whether or not it is waited for.
        """
        was_lost = self._loss is not None
        self._lose("it was closed. Use a session only inside its `with` block", RewardError)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if was_lost else _CLOSE_SECONDS):
                await self._socket.close()


@contextlib.asynccontextmanager
async def connect(router: Router, image: str | None) -> AsyncIterator[Connection]:
    """An open session. Raises `SessionLost` if another try may help, and else `RewardError`."""
    timeout = aiohttp.ClientTimeout(total=SILENCE_SECONDS, sock_connect=CONNECT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, headers=router.headers) as client:
        connection = Connection(router.url, await _upgrade(client, router, image))
        try:
            await connection.receive()
            yield connection
        finally:
            await connection.close()


async def _upgrade(
    client: aiohttp.ClientSession, router: Router, image: str | None
) -> aiohttp.ClientWebSocketResponse:
    url, query = router.url, {} if image is None else {"image": image}
    # The library's errors hold the request's headers, and so the token. They are not chained.
    try:
        return await client.ws_connect(
            url + SESSION_PATH, params=query, autoping=False, max_msg_size=MAX_MESSAGE_BYTES
        )
    except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
        raise router.bad_address() from None
    except aiohttp.WSServerHandshakeError as error:
        if error.status == 401:
            raise router.bad_token() from None
        if error.status in (200, 400, 404, 405):
            raise RewardError(
                f"the sandbox router at {url} answered {error.status} to a request for a session. It must be "
                "as new as the trainer, and a proxy before it must pass WebSockets."
            ) from None
        raise SessionLost(f"the sandbox router at {url} answered {error.status}") from None
    except (aiohttp.ClientError, OSError) as error:
        cause = str(error) or "no answer in time"
        raise SessionLost(f"the sandbox router at {url} cannot be reached ({cause})") from None
