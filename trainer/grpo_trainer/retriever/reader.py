"""Asks a reader model, behind an OpenAI-compatible endpoint, to answer from passages."""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import aclosing

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.errors import Outage
from grpo_api.reader import Reader
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hosted import BadAddress, ChatEndpoint, Refused, Unavailable, gather_watched, is_usable_key

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.5
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 10
_TOO_LONG = re.compile("context.(length|size|window)|maximum model length", re.IGNORECASE)
EVENTS = ("prompts_too_long", "truncated", "retries")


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
        if reader.secret_name and not is_usable_key(self._key):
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
        async with aclosing(ChatEndpoint(self._url, self._key, self._reader.timeout_seconds)) as endpoint:
            work = (self._ask_with_retries(endpoint, slots, each) for each in requests)
            return await gather_watched(work, lambda: self._on_wait(self._trouble), _POLL_SECONDS)

    async def _ask_with_retries(self, endpoint: ChatEndpoint, slots: asyncio.Semaphore, request: Json) -> str:
        # The slot is held through the pauses, so that a reader in trouble gets fewer requests and not more.
        async with slots:
            deadline, pause = time.monotonic() + self._reader.retry_seconds, _FIRST_PAUSE_SECONDS
            while True:
                try:
                    reply = await self._ask(endpoint, request)
                except Unavailable as cause:
                    self._trouble = f"The reader at {self._url} is down: {cause}."
                    if time.monotonic() >= deadline:
                        fix = "Check that it runs, or raise spec.reader.retrySeconds."
                        raise Outage(f"{self._trouble} {fix}") from None
                    self.events["retries"] += 1
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                else:
                    self._trouble = None
                    return reply

    async def _ask(self, endpoint: ChatEndpoint, request: Json) -> str:
        try:
            reply = await endpoint.complete(request)
        except BadAddress:
            raise RunFailure("ReaderRefused", "spec.reader.url is not an address. Check it.") from None
        except Refused as refusal:
            if refusal.status == 429:
                raise Unavailable(f"it {refusal}") from None
            if not (refusal.status == 400 and _TOO_LONG.search(refusal.said)):
                raise self._failure(refusal, endpoint) from None
            if not self.events["prompts_too_long"]:
                logger.warning("A prompt does not fit the reader's context, and counts as unanswered.")
            self.events["prompts_too_long"] += 1
            return ""
        if reply.finish_reason == "length":
            self.events["truncated"] += 1
        return _without_thoughts(reply.text)

    def _failure(self, refusal: Refused, endpoint: ChatEndpoint) -> RunFailure:
        if refusal.status in (401, 403):  # such a reply may quote a part of the key
            detail = f"Put a valid key in the {Env.READER_KEY} of spec.reader.secretName."
        else:
            said = endpoint.quote(refusal.said)
            detail = f"Check spec.reader.model, and that url ends as in /v1. It said: {said}"
        return RunFailure("ReaderRefused", f"The reader at {self._url} {refusal}. {detail}")
