"""The OpenAI-compatible endpoint that workflows call. It records each call in the trajectory of its key."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import zlib
from array import array
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Self

from aiohttp import web
from pydantic import ValidationError

from grpo_api.base import Json
from grpo_trainer.core.episode import Trajectory
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.data.markers import THINK
from grpo_trainer.data.template import ReplyStart, prefill_of
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import LiveEpisode
from grpo_trainer.episodes.replies import without_thinking
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.workflows import MODEL, wire

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 16 * 2**20
_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Tokens:
    """These are the tokens of one reply, in arrays, which take a tenth of the memory of lists."""

    prompt_ids: Sequence[int]
    completion_ids: Sequence[int]
    start: ReplyStart


@dataclass
class Conversation:
    """A conversation is what the endpoint remembers of the calls of one trajectory."""

    episode: LiveEpisode
    trajectory: Trajectory
    key: str = field(default_factory=secrets.token_urlsafe, repr=False)
    has_overflowed: bool = False
    """Its latest prompt was too long."""
    messages: Sequence[Json] = ()
    tools: list[Json] | None = None
    choices: Sequence[tuple[Json, Tokens]] = ()
    """These three are of the last call. Each message is kept as its gist."""
    replies: dict[str, Tokens] = field(default_factory=dict)
    """The keys are the texts that the caller got."""

    def continued(self, messages: Sequence[Json], tools: list[Json] | None) -> Tokens | None:
        """Finds the choice of the last call that these messages go on from, with only results and users'."""
        known = len(self.messages)
        following = messages[known + 1 :]
        if not following or any(message["role"] not in ("user", "tool") for message in following):
            return None
        if tools != self.tools or list(map(wire.gist, messages[:known])) != self.messages:
            return None
        # Of equal choices the last is taken, since only that one can stay in its sequence.
        reply = wire.gist(messages[known])
        return next((tokens for choice, tokens in reversed(self.choices) if choice == reply), None)


@dataclass(frozen=True)
class Response:
    text: str
    status: int = HTTPStatus.OK
    content_type: str = "application/json"


class _Refusal(Exception):
    """The request is not served. The response says why, as OpenAI's does."""

    def __init__(self, status: int, code: str, message: str) -> None:
        error = {"message": message, "type": "invalid_request_error", "code": code}
        self.response = Response(json.dumps({"error": error}), status)


def _keep_proxies_away() -> None:
    """A workflow's own client obeys HTTP_PROXY, and would hand the proxy its key and its prompts."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not {"*", _HOST} & set(map(str.strip, hosts.split(","))):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{hosts},{_HOST}".lstrip(",")


def _read_call(body: bytes) -> wire.Call:
    if len(body) > MAX_REQUEST_BYTES:
        message = f"A request may have {MAX_REQUEST_BYTES} bytes."
        raise _Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "request_too_large", message)
    try:
        return wire.Call.model_validate_json(body)
    except ValidationError as error:
        last = error.errors()[-1]
        place, cause = ".".join(map(str, last["loc"])), last["msg"].removeprefix("Value error, ")
        hint = " The policy reads only text." if "content" in last["loc"] else ""
        message = f"{place}: {cause}.{hint}" if place else f"{cause}."
        raise _Refusal(HTTPStatus.BAD_REQUEST, "invalid_request", message) from None


class Endpoint:
    """The endpoint answers on an event loop of its own, which runs no code of users."""

    def __init__(self, chat: Chat, max_prompt_tokens: int, max_completion_tokens: int) -> None:
        self._chat, self._max_prompt, self._max_completion = chat, max_prompt_tokens, max_completion_tokens
        self._conversations: dict[str, Conversation] = {}

    def __enter__(self) -> Self:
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
        app.router.add_route("*", "/{path:.*}", self._handle_http)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, _HOST, 0, backlog=8192).start()
        return runner

    def open(self, episode: LiveEpisode, role: str) -> Conversation:
        """Starts a trajectory. Its key works until the episode is stopped."""
        conversation = Conversation(episode, episode.trajectory(role))
        self._conversations[conversation.key] = conversation
        episode.on_stop(lambda: self._conversations.pop(conversation.key, None))
        return conversation

    def submit(self, method: str, path: str, authorization: str, body: bytes) -> Future[Response]:
        """Takes a request from any thread, with no connection. Cancelling the future ends the call."""
        return self._loop.start(self._respond(method, path, authorization, body))

    async def _handle_http(self, request: web.Request) -> web.Response:
        authorization = request.headers.get("Authorization", "")
        # The body of a stranger's request is not worth the memory.
        is_known = authorization.removeprefix("Bearer ") in self._conversations
        body = await request.read() if is_known else b""
        response = await self._respond(request.method, request.path, authorization, body)
        return web.Response(text=response.text, status=response.status, content_type=response.content_type)

    async def _respond(self, method: str, path: str, authorization: str, body: bytes) -> Response:
        try:
            conversation = self._conversation_of(authorization)
            if (method, path) == ("POST", "/v1/chat/completions"):
                return await self._complete(conversation, body)
            if (method, path) == ("GET", "/v1/models"):
                model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "grpo-operator"}
                return Response(json.dumps({"object": "list", "data": [model]}))
            message = "This endpoint serves POST /v1/chat/completions and GET /v1/models."
            if path == "/v1/responses":
                message += " In the OpenAI Agents SDK, use OpenAIChatCompletionsModel."
            raise _Refusal(HTTPStatus.NOT_FOUND, "unknown_url", message)
        except _Refusal as refusal:
            return refusal.response
        except Exception:  # a status of 500 keeps it from counting against the model
            logger.exception("The endpoint failed on a request.")
            return Response("The endpoint failed.", HTTPStatus.INTERNAL_SERVER_ERROR, "text/plain")

    def _conversation_of(self, authorization: str) -> Conversation:
        conversation = self._conversations.get(authorization.removeprefix("Bearer "))
        if conversation is None:
            message = "This key is unknown, or its episode has ended. Use the task's api_key."
            raise _Refusal(HTTPStatus.UNAUTHORIZED, "invalid_api_key", message)
        return conversation

    def _prefill(self, call: wire.Call, identity: int) -> str:
        """Gives the text that the call forces. It joins the prompt, so it is not trained on."""
        if call.forces_call:
            return self._chat.call_opening(call.forced_tool, wire.call_id(identity, 0))
        return call.json_opening

    def _prompt(
        self, conversation: Conversation, messages: list[Json], tools: list[Json] | None, prefill: str
    ) -> tuple[list[int], ReplyStart]:
        """Builds the prompt. If the messages go on from the last reply, its tokens stand for its text."""
        if last := conversation.continued(messages, tools):
            reply, *following = messages[len(conversation.messages) :]
            calls = {call["id"]: call["function"]["name"] for call in reply.get("tool_calls", ())}
            with contextlib.suppress(RunFailure):  # the template wants to see the real conversation
                bridge = self._chat.bridge(
                    last.completion_ids, following, prefill=prefill, tools=tools, calls=calls
                )
                return [*last.prompt_ids, *last.completion_ids, *bridge], self._start_at_end(bridge)
        new_turn = messages[-1]["content"] in conversation.replies  # a finished reply is no prefill
        if prefill and not new_turn and prefill_of(messages):
            message = (
                "messages: the last one starts the reply, and so does tool_choice or response_format. "
                "Leave one of them out."
            )
            raise _Refusal(HTTPStatus.BAD_REQUEST, "invalid_request", message)
        try:
            ids = list(self._chat.opening(messages, tools, prefill=prefill, new_turn=new_turn))
        except RunFailure as error:
            raise _Refusal(HTTPStatus.BAD_REQUEST, "invalid_messages", str(error)) from None
        is_begun_by_us = prefill or messages[-1]["role"] == "tool"
        return ids, self._start_at_end(ids) if is_begun_by_us else self._chat.reply_start(ids)

    def _start_at_end(self, ids: Sequence[int]) -> ReplyStart:
        """Some templates put no marker before a reply to a result, so a tool's text could pass for one."""
        is_thinking = self._chat.text(ids[-16:], with_special=True).rstrip().endswith(THINK)
        return ReplyStart(THINK if is_thinking else "")

    async def _complete(self, conversation: Conversation, body: bytes) -> Response:
        call, episode, trajectory = _read_call(body), conversation.episode, conversation.trajectory
        messages = call.for_template()
        # A template may show the id of a tool call, so it must be the same in a resumed run.
        identity = seed_of(episode.seed, len(trajectory.steps), zlib.crc32(json.dumps(messages).encode()))
        prefill = self._prefill(call, identity)
        ids, start = self._prompt(conversation, messages, call.tools, prefill)
        conversation.has_overflowed = len(ids) > self._max_prompt
        if conversation.has_overflowed:
            message = (
                f"The prompt has {len(ids)} tokens, and spec.dataset.maxPromptTokens is {self._max_prompt}."
            )
            raise _Refusal(HTTPStatus.BAD_REQUEST, "context_length_exceeded", message)
        limit = min(
            call.max_completion_tokens or call.max_tokens or self._max_completion, self._max_completion
        )
        futures = [
            episode.sample(trajectory, ids, max_tokens=limit, stop=call.stops) for _ in range(call.n or 1)
        ]
        rollouts = await asyncio.gather(*map(asyncio.wrap_future, futures))

        prompt_ids, choices, kept = array("i", ids), [], []
        for index, rollout in enumerate(rollouts):
            trajectory.add(messages, rollout, prefill + self._chat.text(rollout.completion_ids))
            reply = self._chat.reply(rollout, start, call.callable_tools, prefill=prefill, stops=call.stops)
            tokens = Tokens(prompt_ids, array("i", rollout.completion_ids), start)
            if call.wants_json and reply.reasoning is not None:
                reply = without_thinking(reply, was_opened=start.opens_thinking)
                tokens = replace(tokens, start=ReplyStart())
            written = wire.message_of(reply, identity + index, messages)
            choices.append(wire.choice_of(index, written, reply.errors, is_cut=rollout.is_cut))
            kept.append((wire.gist(wire.Message.model_validate(written).for_template()), tokens))
            conversation.replies[reply.content] = tokens
        conversation.messages = list(map(wire.gist, messages))
        conversation.tools, conversation.choices = call.tools, kept
        whole = wire.completion(choices, rollouts, identity)
        if call.stream:
            return Response(wire.as_events(whole, call), content_type="text/event-stream")
        return Response(json.dumps(whole))
