"""Serves what an episode asks for from the worker, which so needs no key of the endpoint or the sandbox."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from typing import Any

from grpo_trainer.core.errors import RewardError
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import LiveEpisode
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.runtime.playing_now import EPISODE
from grpo_trainer.sessions import Session
from grpo_trainer.tools.sandboxed import opener_of
from grpo_trainer.workflows.endpoint import Conversation, Endpoint
from grpo_trainer.workflows.task_sets.protocol import Complete, Failure, UseSession
from grpo_trainer.workflows.tasks import MAX_TRAJECTORIES


class ToolCheck:
    """Refuses a model that would not see the task set's tools. It looks once, as that renders prompts."""

    def __init__(self, chat: Chat) -> None:
        self._chat, self._has_passed = chat, False

    def __call__(self, conversation: Conversation) -> None:
        if self._has_passed or not conversation.tools:
            return
        if self._chat.tool_form(conversation.tools) is None:
            raise RewardError(
                "the task set has tools, and the model's chat template does not show them, or its calls "
                "cannot be read. Name a model that is made for tools, or set spec.model.chatTemplate."
            )
        self._has_passed = True


class Requests:
    """These are the requests of one episode. What `serve` raises ends the episode."""

    def __init__(
        self, episode: LiveEpisode, endpoint: Endpoint, check_tools: ToolCheck, context: GradingContext
    ) -> None:
        self._episode, self._endpoint, self._check_tools = episode, endpoint, check_tools
        self._open_session = opener_of(context)
        self.conversations: dict[str, Conversation] = {}
        """By the id of their trace."""
        self._sessions: dict[str, tuple[Session, AsyncExitStack]] = {}
        self._opening = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def serve(self, request: Complete | UseSession) -> Any:
        if isinstance(request, Complete):
            return await self._complete(request)
        if request.method == "close":
            return await self._close(request.session)
        session = await self._session(request.session, request.image)
        try:
            answer = await getattr(session, request.method)(*request.arguments)
        except (OSError, ValueError) as error:
            return Failure(str(error))
        return (answer.output, answer.exit_code) if request.method == "run" else answer

    async def _complete(self, request: Complete) -> tuple[int, str, str]:
        if request.trace not in self.conversations:
            if len(self.conversations) >= MAX_TRAJECTORIES:
                raise ValueError(f"the task set ran more than {MAX_TRAJECTORIES} agents in one episode")
            self.conversations[request.trace] = self._endpoint.open(self._episode, request.role)
        conversation = self.conversations[request.trace]
        call = self._endpoint.submit(
            "POST", "/v1/chat/completions", f"Bearer {conversation.key}", request.body
        )
        response = await asyncio.wrap_future(call)
        self._check_tools(conversation)
        return int(response.status), response.content_type, response.text

    async def _session(self, name: str, image: str | None) -> Session:
        async with self._opening[name]:
            if name not in self._sessions:
                EPISODE.set(self._episode)
                stack, opened = AsyncExitStack(), self._open_session(image=image)
                self._sessions[name] = await stack.enter_async_context(opened), stack
        return self._sessions[name][0]

    async def _close(self, name: str) -> None:
        if name in self._sessions:
            await self._sessions.pop(name)[1].aclose()

    async def aclose(self) -> None:
        for name in list(self._sessions):
            await self._close(name)
