"""The OpenAI-compatible endpoint that workflows call. It records each call in the trajectory of its key."""

import asyncio
import contextlib
import json
import os
import resource
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from aiohttp import web
from pydantic import ValidationError

from grpo_api.base import Json
from grpo_trainer.core.episode import Trajectory
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Rollout, seed_of
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Try
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.workflows import MODEL, wire

MAX_REQUEST_BYTES = 16 * 2**20
_OPEN_FILES = 16384
_HOST = "127.0.0.1"


@dataclass
class Line:
    """The calls of one trajectory."""

    attempt: Try
    trajectory: Trajectory
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    has_overflowed: bool = False
    """Its latest prompt was too long."""
    last: Rollout | None = None
    said: Sequence[Json] = ()
    """The messages of the `last` call, and its reply."""
    tools: list[Json] | None = None
    replies: dict[str, Rollout] = field(default_factory=dict)
    """By the text that the caller got."""


def _refusal(kind: type[web.HTTPError], code: str, message: str) -> web.HTTPError:
    error = {"message": message, "type": "invalid_request_error", "code": code}
    return kind(text=json.dumps({"error": error}), content_type="application/json")


def _keep_proxies_away() -> None:
    """A workflow's own client obeys HTTP_PROXY, and would hand the proxy its key and its prompts."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not {"*", _HOST} & set(map(str.strip, hosts.split(","))):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{hosts},{_HOST}".lstrip(",")


class Endpoint:
    def __init__(self, chat: Chat, max_prompt_tokens: int, max_completion_tokens: int) -> None:
        self._chat, self._max_prompt, self._max_completion = chat, max_prompt_tokens, max_completion_tokens
        self._lines: dict[str, Line] = {}

    def __enter__(self) -> Self:
        # Each episode has an event loop and both ends of its connections.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_OPEN_FILES, hard)), hard))
        _keep_proxies_away()
        self._loop = BackgroundLoop()
        self._runner = self._loop.wait(self._serve())
        self.base_url = f"http://{_HOST}:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.wait(self._runner.cleanup())
        self._loop.close()

    async def _serve(self) -> web.AppRunner:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        app.add_routes(
            [web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._models)]
        )
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, _HOST, 0, backlog=1024).start()
        return runner

    def open(self, attempt: Try, role: str) -> Line:
        """Its key works until the try ends."""
        line = Line(attempt, attempt.trajectory(role))
        self._lines[line.key] = line
        attempt.on_stop(lambda: self._lines.pop(line.key, None))
        return line

    def _line(self, request: web.Request) -> Line:
        line = self._lines.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if line is None:
            message = "This key is unknown, or its episode has ended. Use the task's api_key."
            raise _refusal(web.HTTPUnauthorized, "invalid_api_key", message)
        return line

    async def _models(self, request: web.Request) -> web.Response:
        self._line(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "grpo-operator"}
        return web.json_response({"object": "list", "data": [model]})

    def _prompt(self, line: Line, messages: list[Json], tools: list[Json] | None) -> list[int]:
        """If the messages go on from the last reply as it was given, its tokens stand for its text."""
        known, last = len(line.said), line.last
        following = messages[known:]
        is_continued = following and messages[:known] == line.said and tools == line.tools
        if last and is_continued and all(message["role"] in ("user", "tool") for message in following):
            with contextlib.suppress(RunFailure):  # the template wants to see the real conversation
                return [
                    *last.prompt_ids,
                    *last.completion_ids,
                    *self._chat.bridge(last.completion_ids, following),
                ]
        try:
            # A reply that the model has finished is no prefill.
            return list(self._chat.opening(messages, tools, new_turn=messages[-1]["content"] in line.replies))
        except RunFailure as error:
            raise _refusal(web.HTTPBadRequest, "invalid_messages", str(error)) from None

    async def _complete(self, request: web.Request) -> web.Response:
        line = self._line(request)
        try:
            call = wire.Call.model_validate_json(await request.read())
        except ValidationError as error:
            first = error.errors()[-1]
            message = (
                f"{'.'.join(map(str, first['loc']))}: {first['msg']}. The policy reads and writes one text."
            )
            raise _refusal(web.HTTPBadRequest, "invalid_request", message) from None
        messages = [message.for_template() for message in call.messages]
        ids = self._prompt(line, messages, call.tools)
        line.has_overflowed = len(ids) > self._max_prompt
        if line.has_overflowed:
            message = (
                f"The prompt has {len(ids)} tokens, and spec.dataset.maxPromptTokens is {self._max_prompt}."
            )
            raise _refusal(web.HTTPBadRequest, "context_length_exceeded", message)
        limit = min(
            call.max_completion_tokens or call.max_tokens or self._max_completion, self._max_completion
        )
        rollout = await asyncio.wrap_future(
            line.attempt.sample(line.trajectory, ids, max_tokens=limit, stop=call.stops)
        )
        text = self._chat.text(rollout.completion_ids)
        line.trajectory.add(messages, rollout, text)
        # A template may show the id of a tool call, so it must be the same in a resumed run.
        identity = f"{seed_of(line.attempt.seed, len(line.trajectory.steps), len(ids)):x}"
        reply = wire.message_of(text, call, identity)
        line.last, line.tools = rollout, call.tools
        line.said = [*messages, wire.Message.model_validate(reply).for_template()]
        line.replies[reply["content"] or ""] = rollout
        whole = wire.completion(reply, rollout, identity)
        if call.stream:
            return web.Response(text=wire.as_events(whole), content_type="text/event-stream")
        return web.json_response(whole)
