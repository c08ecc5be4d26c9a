"""The task and the callers that a workflow is given."""

import asyncio
import copy
import re
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import openai

from grpo_api.base import Json
from grpo_api.rewards import Reward
from grpo_trainer.core.episode import DEFAULT_ROLE, Flaw
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.cells import BadCell, Row
from grpo_trainer.data.prompts import Prompt
from grpo_trainer.data.tasks import read_task
from grpo_trainer.data.template import ReplyStart
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import LiveEpisode
from grpo_trainer.rewards.grader import NO_TRAINER, Grader, Sample
from grpo_trainer.rewards.mishaps import Tally, is_function_failure
from grpo_trainer.rewards.samples import GradingContext, Mark
from grpo_trainer.workflows.end_state.task_session import TaskSession
from grpo_trainer.workflows.end_state.workspace import BrokenTask, Workspace
from grpo_trainer.workflows.endpoint import Conversation, Endpoint

MAX_TRAJECTORIES = 1024


@dataclass(frozen=True)
class Grading:
    """This holds some of a run's rewards, with their grader."""

    rewards: Sequence[Reward]
    grader: Grader

    async def marks(self, sample: Sample) -> list[tuple[Reward, Mark]]:
        """Grades a sample with each reward. The marks have their final values."""
        if not self.rewards:
            return []
        (grade,) = await asyncio.to_thread(self.grader.grade, [sample], NO_TRAINER)
        (values,) = self.grader.settle([grade]).values
        return [
            (reward, replace(mark, value=value))
            for reward, mark, value in zip(self.rewards, grade.marks, values, strict=True)
        ]


@dataclass(frozen=True)
class Services:
    """These are what the episodes of a process share."""

    endpoint: Endpoint
    chat: Chat
    local: Grading
    sandboxed: Grading
    """With any judges. These are kept apart, since only they wait in an outage, and only the others hang."""
    end_state: Reward | None
    context: GradingContext

    def take_tallies(self) -> list[Tally]:
        return [*self.local.grader.take_tallies(), *self.sandboxed.grader.take_tallies()]


class LiveCaller:
    """This is the `Caller` that a workflow gets. Its trajectory starts when it is first used."""

    def __init__(self, open_conversation: Callable[[], Conversation], base_url: str, http: Any) -> None:
        self._open_conversation, self.base_url, self._http = open_conversation, base_url, http

    @cached_property
    def conversation(self) -> Conversation:
        return self._open_conversation()

    @property
    def api_key(self) -> str:
        return self.conversation.key

    @cached_property
    def client(self) -> openai.AsyncOpenAI:
        """This client has no time-out, as the episode has one, and no retries, which would be turns."""
        return openai.AsyncOpenAI(
            base_url=self.base_url, api_key=self.api_key, http_client=self._http, timeout=None, max_retries=0
        )


class LiveTask(LiveCaller):
    """This is the `Task` that a workflow gets."""

    def __init__(
        self,
        services: Services,
        episode: LiveEpisode,
        row: dict[str, Any],
        prompt: Prompt,
        place: str,
        http: Any,
    ) -> None:
        super().__init__(lambda: self._open(DEFAULT_ROLE), services.endpoint.base_url, http)
        self._services, self._episode = services, episode
        self.row, self._prompt, self._place = row, prompt, place
        self.seed = episode.seed % 2**32  # NumPy takes no larger one
        self.conversations: list[Conversation] = []
        self.reward_values: dict[str, float] = {}
        """Each reward's value for the reply that was graded last."""
        self.metrics: dict[str, float] = {}
        """Those of its workspace."""
        self.is_row_ungradable = False
        """Whether the last grade was None for the sake of the row."""

    @property
    def messages(self) -> list[Any]:
        return copy.deepcopy(self._prompt.messages)

    @property
    def tools(self) -> list[Any] | None:
        return copy.deepcopy(self._prompt.tools)

    def _open(self, role: str) -> Conversation:
        if len(self.conversations) >= MAX_TRAJECTORIES:
            raise ValueError(f"an episode can have {MAX_TRAJECTORIES} trajectories")
        self.conversations.append(self._services.endpoint.open(self._episode, role))
        return self.conversations[-1]

    def trajectory(self, role: str) -> LiveCaller:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,62}", role):
            raise ValueError(f"the role {role!r:.80} must be one word of letters, digits, _ and -")
        conversation = self._open(role)
        return LiveCaller(lambda: conversation, self.base_url, self._http)

    @asynccontextmanager
    async def workspace(self) -> AsyncIterator[TaskSession]:
        if (reward := self._services.end_state) is None:
            raise RewardError("task.workspace needs the reward end_state. Add it to spec.rewards.")
        try:
            workspace = Workspace(read_task(Row(self.row), reward), self._services.context)
        except BadCell as error:
            raise BrokenTask(f"The row is no task: {error}.") from None
        async with workspace.open() as session:
            yield session
        self._episode.end_state, self.metrics = workspace.end_state, workspace.metrics

    def _end_state_marks(self) -> list[tuple[Reward, Mark]]:
        if (reward := self._services.end_state) is None:
            return []
        if self._episode.end_state is None:
            raise RewardError(
                "end_state has no value yet. Call task.grade after the block of task.workspace."
            )
        return [(reward, Mark(self._episode.end_state.reward))]

    async def grade(self, reply: str, *, earlier: Sequence[Json] = ()) -> float | None:
        local, sandboxed = self._services.local, self._services.sandboxed
        marks = self._end_state_marks()
        if not (marks or local.rewards or sandboxed.rewards):
            raise RewardError(
                "task.grade needs spec.rewards. Add one, or work the reward out in the workflow."
            )
        call = next(
            (
                conversation.replies[reply]
                for conversation in self.conversations
                if reply in conversation.replies
            ),
            None,
        )
        start = call.start if call else ReplyStart()
        sample = Sample(
            prompt=self._prompt.messages,
            completion=start.unclosed + reply,
            completion_ids=list(call.completion_ids) if call else (),
            row=self.row,
            group=0,
            think_opened=start.opens_thinking,
            prompt_text=self._prompt.text,
            place=self._place,
            earlier=earlier,
        )
        marks += await local.marks(sample)
        # A wait for the sandbox or a judge must not run into the time-out, which counts against the model.
        with self._episode.stopwatch.paused():
            marks += await sandboxed.marks(sample)
        leaves_group = any(mark.leaves_group for _, mark in marks)
        known = [
            (reward, mark.value) for reward, mark in marks if mark.value is not None and not leaves_group
        ]
        self.reward_values = {f"rewards/{reward.label}": value for reward, value in known}
        self._note_fault(reply, marks, has_value=bool(known), leaves_group=leaves_group)
        return sum(reward.weight * value for reward, value in known) if known else None

    def _note_fault(
        self, reply: str, marks: Sequence[tuple[Reward, Mark]], *, has_value: bool, leaves_group: bool
    ) -> None:
        """Notes whose fault it is if a reply could not be graded: a service's, the row's or the model's."""
        if unavailable := next((reward for reward, mark in marks if mark.event == "outages"), None):
            self._episode.outage = f"The reward {unavailable.label} met an outage."
        self.is_row_ungradable = leaves_group or (not has_value and all(mark.event for _, mark in marks))
        flaw: Flaw | None = None
        # A judge that fails has given its own worst value, and the other rewards still count.
        has_failed = any(is_function_failure(mark) for reward, mark in marks if reward.name != "judge")
        if not self.is_row_ungradable and has_failed:
            flaw = "failed"
        elif not (self.is_row_ungradable or has_value):
            flaw = "no_value"
        for conversation in self.conversations:
            if reply in conversation.replies:
                conversation.trajectory.flaw = flaw
                conversation.trajectory.valued = {
                    reward.label: mark.value is not None
                    for reward, mark in marks
                    if reward.name == "custom" and has_value
                }
