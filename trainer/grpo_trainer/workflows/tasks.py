"""The task and the callers that a workflow is given."""

import asyncio
import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import openai

from grpo_api.rewards import Reward
from grpo_trainer.core.episode import DEFAULT_ROLE, Flaw
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.prompts import Prompt
from grpo_trainer.data.template import ReplyStart
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Try
from grpo_trainer.rewards.grader import NO_TRAINER, Grader, Sample
from grpo_trainer.rewards.mishaps import Tally, is_function_failure
from grpo_trainer.rewards.samples import Mark
from grpo_trainer.workflows.endpoint import Endpoint, Line

MAX_TRAJECTORIES = 1024


@dataclass(frozen=True)
class Grading:
    """Some of a run's rewards, with their grader."""

    rewards: Sequence[Reward]
    grader: Grader

    async def marks(self, sample: Sample) -> list[tuple[Reward, Mark]]:
        """Each with its final value."""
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
    """What the episodes of a process share."""

    endpoint: Endpoint
    chat: Chat
    local: Grading
    sandboxed: Grading
    """Apart, since only these can be made to wait by an outage, and only the others can hang."""

    def take_tallies(self) -> list[Tally]:
        return [*self.local.grader.take_tallies(), *self.sandboxed.grader.take_tallies()]


class LiveCaller:
    def __init__(self, open_line: Callable[[], Line], base_url: str, http: Any) -> None:
        self._open_line, self.base_url, self._http = open_line, base_url, http

    @cached_property
    def line(self) -> Line:
        return self._open_line()

    @property
    def api_key(self) -> str:
        return self.line.key

    @cached_property
    def client(self) -> openai.AsyncOpenAI:
        """The episode has a time-out, and a call that was sent twice would be two steps."""
        return openai.AsyncOpenAI(
            base_url=self.base_url, api_key=self.api_key, http_client=self._http, timeout=None, max_retries=0
        )


class LiveTask(LiveCaller):
    def __init__(
        self, services: Services, attempt: Try, row: dict[str, Any], prompt: Prompt, place: str, http: Any
    ) -> None:
        super().__init__(lambda: self._open(DEFAULT_ROLE), services.endpoint.base_url, http)
        self._services, self._attempt = services, attempt
        self.row, self._prompt, self._place = row, prompt, place
        self.seed = attempt.seed % 2**32  # NumPy takes no larger one
        self.lines: list[Line] = []
        self.graded: dict[str, float] = {}
        """Each reward's value for the reply that was graded last."""
        self.is_beyond_judging = False
        """Whether the last grade was None for the sake of the row."""

    @property
    def messages(self) -> list[Any]:
        return copy.deepcopy(self._prompt.messages)

    @property
    def tools(self) -> list[Any] | None:
        return copy.deepcopy(self._prompt.tools)

    def _open(self, role: str) -> Line:
        if len(self.lines) >= MAX_TRAJECTORIES:
            raise ValueError(f"an episode can have {MAX_TRAJECTORIES} trajectories")
        self.lines.append(self._services.endpoint.open(self._attempt, role))
        return self.lines[-1]

    def trajectory(self, role: str) -> LiveCaller:
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_-]{0,62}", role):
            raise ValueError(f"the role {role!r:.80} must be one word of letters, digits, _ and -")
        line = self._open(role)
        return LiveCaller(lambda: line, self.base_url, self._http)

    async def grade(self, reply: str) -> float | None:
        local, sandboxed = self._services.local, self._services.sandboxed
        if not (local.rewards or sandboxed.rewards):
            raise RewardError(
                "task.grade needs spec.rewards. Add one, or work the reward out in the workflow."
            )
        call = next((line.replies[reply] for line in self.lines if reply in line.replies), None)
        start = self._services.chat.reply_start(call.prompt_ids) if call else ReplyStart()
        sample = Sample(
            prompt=self._prompt.messages,
            completion=start.unclosed + reply,
            completion_ids=call.completion_ids if call else (),
            row=self.row,
            group=0,
            think_opened=start.opens_thinking,
            prompt_text=self._prompt.text,
            place=self._place,
        )
        marks = await local.marks(sample)
        # An outage of the sandbox must not run into the time-out, which counts against the model.
        with self._attempt.stopwatch.paused():
            marks += await sandboxed.marks(sample)
        is_out = any(mark.leaves_group for _, mark in marks)
        known = [(reward, mark.value) for reward, mark in marks if mark.value is not None and not is_out]
        self.graded = {f"rewards/{reward.label}": value for reward, value in known}
        self._note_fault(reply, marks, has_value=bool(known), is_out=is_out)
        return sum(reward.weight * value for reward, value in known) if known else None

    def _note_fault(
        self, reply: str, marks: Sequence[tuple[Reward, Mark]], *, has_value: bool, is_out: bool
    ) -> None:
        """Notes whose fault it is if a reply could not be graded: a service's, the row's or the model's."""
        if away := next((reward for reward, mark in marks if mark.event == "outages"), None):
            self._attempt.outage = f"The reward {away.label} met an outage."
        self.is_beyond_judging = is_out or (not has_value and all(mark.event for _, mark in marks))
        flaw: Flaw | None = None
        if not self.is_beyond_judging and any(is_function_failure(mark) for _, mark in marks):
            flaw = "failed"
        elif not (self.is_beyond_judging or has_value):
            flaw = "no_value"
        for line in self.lines:
            if reply in line.replies:
                line.trajectory.flaw = flaw
                line.trajectory.valued = {
                    reward.label: mark.value is not None
                    for reward, mark in marks
                    if reward.name == "custom" and has_value
                }
