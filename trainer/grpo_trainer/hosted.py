"""Asks a model behind an OpenAI-compatible chat endpoint once. Its callers decide what is tried again."""

import asyncio
import json
import re
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp

from grpo_api.base import Json
from grpo_api.credentials import HIDDEN
from grpo_api.redaction import redacted

T = TypeVar("T")

_MAX_REPLY_BYTES = 2**24
_MAX_QUOTED_CHARS = 300
_RETRYABLE_STATUSES = (409, 425)
_GATEWAY_TIMEOUTS = (408, 504, 524)
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# OpenAI says these with the status of a rate limit, although no wait fixes them.
_NO_RATE_LIMIT = re.compile("insufficient_quota|request too large", re.IGNORECASE)


class Unavailable(Exception):
    """Another try may get an answer."""


class TimedOut(Unavailable):
    """No whole reply came in time."""


class Busy(Unavailable):
    """The endpoint limits the rate of requests."""

    def __init__(self, retry_after: str) -> None:
        super().__init__("it answered with status 429")
        self.seconds = float(retry_after) if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", retry_after) else 0.0
        """The pause that it asks for."""


class Refused(Exception):
    """The endpoint will not take this request."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"answered with status {status}")
        self.status, self.said = status, said


class BadAddress(Exception):
    """No request can be sent to this URL."""


@dataclass(frozen=True)
class ChatReply:
    text: str
    """Without any reasoning that the endpoint has put into a field of its own."""
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int


def is_usable_key(key: str) -> bool:
    """Whether a header can carry it."""
    return bool(re.fullmatch("[!-~]+", key))


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    if not isinstance(content, str | None):
        raise TypeError("the content is not text")
    return content or ""


def _tokens(usage: Any, name: str) -> int:
    count = usage.get(name) if isinstance(usage, dict) else None
    return count if isinstance(count, int) and 0 <= count < 2**32 else 0


def _chat_reply(body: str) -> ChatReply:
    try:
        completion = json.loads(body)
        choice = completion["choices"][0]
        finish_reason = str(choice.get("finish_reason"))
        text = "" if finish_reason.startswith("content_filter") else _text(choice["message"].get("content"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise Unavailable("its reply is not a chat completion") from None
    if finish_reason in _BROKEN_OFF or not (text or choice.get("finish_reason")):
        raise Unavailable("it broke off its reply")
    usage = completion.get("usage")
    return ChatReply(
        text, finish_reason, _tokens(usage, "prompt_tokens"), _tokens(usage, "completion_tokens")
    )


class ChatEndpoint:
    """Make it, use it and close it on one event loop. No error of it holds the key."""

    def __init__(self, url: str, key: str, timeout_seconds: float) -> None:
        self._url, self._key, self._seconds = f"{url.rstrip('/')}/chat/completions", key, timeout_seconds
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=timeout_seconds),
            connector=aiohttp.TCPConnector(limit=0),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def complete(self, request: Json) -> ChatReply:
        """Raises Unavailable, Refused or BadAddress."""
        body = b""
        try:
            async with self._session.post(self._url, json=request, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > _MAX_REPLY_BYTES:
                        raise Unavailable("its reply has over 16 MiB")
        except (aiohttp.InvalidURL, UnicodeError):
            raise BadAddress from None
        except TimeoutError:
            raise TimedOut(f"no reply in {self._seconds:g} s") from None
        except aiohttp.ClientError as error:  # its text can hold the request's headers
            raise Unavailable(f"the connection failed ({type(error).__name__})") from None
        status, text = response.status, body.decode(errors="replace")
        if status == 429 and not _NO_RATE_LIMIT.search(text):
            raise Busy(response.headers.get("Retry-After", ""))
        if status in _GATEWAY_TIMEOUTS:
            raise TimedOut(f"no reply in time, by its status {status}")
        if status >= 500 or status in _RETRYABLE_STATUSES:
            raise Unavailable(f"it answered with status {status}")
        if status != 200:
            raise Refused(status, text)
        return _chat_reply(text)

    def quote(self, said: str) -> str:
        """Makes what the endpoint said fit for a message: short, on one line and without secrets."""
        hidden = redacted(said.replace(self._key, HIDDEN) if self._key else said)
        return " ".join(hidden.split())[:_MAX_QUOTED_CHARS]


async def gather_watched(
    work: Iterable[Coroutine[Any, Any, T]], watch: Callable[[], None], every_seconds: float
) -> list[T]:
    """Runs all the work at once, and calls `watch` meanwhile. The first error of either ends all of it."""
    tasks = [asyncio.create_task(each) for each in work]
    results = asyncio.gather(*tasks)
    try:
        while not (await asyncio.wait([results], timeout=every_seconds))[0]:
            watch()
        return results.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(results, *tasks, return_exceptions=True)
