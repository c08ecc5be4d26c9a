"""Asks a reader model, behind an OpenAI-compatible endpoint, to answer from passages."""

import asyncio
import json
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence

import aiohttp

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.errors import Outage
from grpo_api.reader import Reader
from grpo_trainer.core.errors import RunFailure

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10
_MAX_REPLY_BYTES = 2**24
_RETRYABLE_STATUSES = (408, 409, 425, 429)
_TOO_LONG = re.compile("context.(length|size|window)|maximum model length", re.IGNORECASE)
EVENTS = ("prompts_too_long", "truncated", "retries")


class _Unavailable(Exception):
    """Another try may get an answer."""


def _without_thoughts(reply: str) -> str:
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


class ReaderClient:
    def __init__(
        self,
        reader: Reader,
        *,
        sidecar_port: int | None = None,
        key: str | None = None,
        on_wait: Callable[[str | None], None] = lambda _: None,
    ) -> None:
        """`on_wait` is called twice a second while requests are open, with the outage if there is one. What
        it raises ends them."""
        self._reader, self._on_wait = reader, on_wait
        self._url = (reader.url or f"http://127.0.0.1:{sidecar_port}/v1").rstrip("/")
        # A key that happens to be in the shell goes nowhere unless the spec asks for one.
        self._key = (key or "").strip() if reader.secret_name else ""
        if reader.secret_name and not re.fullmatch("[!-~]+", self._key):
            raise RunFailure(
                "ReaderRefused",
                f"spec.reader.secretName: {Env.READER_KEY} is not set, or is not one word of ASCII. Put the "
                "key in the Secret under that name, or on this machine in that variable.",
            )
        self._trouble: str | None = None
        self.events: Counter[str] = Counter()

    def answer(self, asked: Sequence[tuple[str, Sequence[str]]]) -> list[str]:
        """A reply to each question with its passages. Raises Outage, and never makes a reply up for one."""
        return asyncio.run(self._answer_all([self._request(*each) for each in asked]))

    def _request(self, question: str, passages: Sequence[str]) -> Json:
        reader = self._reader
        texts = [*(f"Passage: {passage}" for passage in passages), f"Question: {question}"]
        roles = {"system": reader.system_prompt, "user": "\n\n".join(texts)}
        return {
            "model": reader.model,
            "messages": [{"role": role, "content": text} for role, text in roles.items() if text],
            "max_tokens": reader.max_completion_tokens,
            "temperature": reader.temperature,
            "top_p": reader.top_p,
            **({"chat_template_kwargs": reader.chat_template_args} if reader.chat_template_args else {}),
        }

    async def _answer_all(self, requests: Sequence[Json]) -> list[str]:
        slots = asyncio.Semaphore(self._reader.max_concurrent)
        async with aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(total=self._reader.timeout_seconds),
            connector=aiohttp.TCPConnector(limit=0),
        ) as session:
            tasks = [asyncio.create_task(self._ask_with_retries(session, slots, each)) for each in requests]
            replies = asyncio.gather(*tasks)
            try:
                while not (await asyncio.wait([replies], timeout=_POLL_SECONDS))[0]:
                    self._on_wait(self._trouble)
                return replies.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(replies, *tasks, return_exceptions=True)

    async def _ask_with_retries(
        self, session: aiohttp.ClientSession, slots: asyncio.Semaphore, request: Json
    ) -> str:
        # The slot is held through the pauses, so that a reader in trouble gets fewer requests and not more.
        async with slots:
            deadline, pause = time.monotonic() + self._reader.retry_seconds, _FIRST_PAUSE_SECONDS
            while True:
                try:
                    reply = await self._ask(session, request)
                except _Unavailable as cause:
                    self._trouble = f"The reader at {self._url} is away: {cause}."
                    if time.monotonic() >= deadline:
                        fix = "Check that it runs, or raise spec.reader.retrySeconds."
                        raise Outage(f"{self._trouble} {fix}") from None
                    self.events["retries"] += 1
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                else:
                    self._trouble = None
                    return reply

    async def _ask(self, session: aiohttp.ClientSession, request: Json) -> str:
        body = b""
        try:
            url = f"{self._url}/chat/completions"
            async with session.post(url, json=request, allow_redirects=False) as response:
                async for chunk in response.content.iter_any():
                    if len(body := body + chunk) > _MAX_REPLY_BYTES:
                        raise _Unavailable("its reply has over 16 MiB")
        except aiohttp.InvalidURL:
            raise RunFailure("ReaderRefused", "spec.reader.url is not an address. Check it.") from None
        except TimeoutError:
            raise _Unavailable(f"no reply in {self._reader.timeout_seconds} s") from None
        except aiohttp.ClientError as error:  # its text can hold the request's headers
            raise _Unavailable(f"the connection failed ({type(error).__name__})") from None
        if response.status >= 500 or response.status in _RETRYABLE_STATUSES:
            raise _Unavailable(f"it answered with status {response.status}")
        text = body.decode(errors="replace")
        if response.status == 400 and _TOO_LONG.search(text):
            if not self.events["prompts_too_long"]:
                logger.warning("A prompt does not fit the reader's context, and counts as unanswered.")
            self.events["prompts_too_long"] += 1
            return ""
        if response.status != 200:
            raise self._refusal(response.status, text)
        return self._reply(text)

    def _refusal(self, status: int, text: str) -> RunFailure:
        if status in (401, 403):  # such a reply may quote a part of the key
            detail = f"Put a valid key in the {Env.READER_KEY} of spec.reader.secretName."
        else:
            said = " ".join((text.replace(self._key, "***") if self._key else text).split())[:300]
            detail = f"Check spec.reader.model, and that url ends as in /v1. It said: {said}"
        return RunFailure(
            "ReaderRefused", f"The reader at {self._url} answered with status {status}. {detail}"
        )

    def _reply(self, text: str) -> str:
        try:
            choice = json.loads(text)["choices"][0]
            reply = _without_thoughts(choice["message"].get("content") or "")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise _Unavailable("its reply is not a chat completion") from None
        if choice.get("finish_reason") in ("abort", "error"):
            raise _Unavailable("it broke off its reply")
        if choice.get("finish_reason") == "length":
            self.events["truncated"] += 1
        return reply
