"""The record of an episode. A single answer is an episode of one turn.

A trajectory holds the turns of one role. The field is called `steps`, since traces store it under that name.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from grpo_api.base import Json
from grpo_api.episodes import Ending
from grpo_trainer.core.rollout import Rollout

DEFAULT_ROLE = "agent"

Blame = Literal["model", "service", "task"]
"""Whose fault an error is. A task is at fault if no reply of the model could have helped."""
Flaw = Literal["failed", "no_value"]
"""How a trajectory went wrong: code failed on its replies, or answered them with None."""
CallError = Literal["Malformed", "UnknownTool", "BadArguments", "TooManyCalls", "TimedOut", "Failed"]


@dataclass(frozen=True)
class CallRecord:
    """A call that a reply made to one of `spec.tools`. A malformed one has no name and no arguments."""

    name: str
    arguments: str
    output: str
    """What the model read."""
    error: CallError | None = None
    seconds: float = 0.0

    def __str__(self) -> str:
        heading = f"{self.name} {self.arguments}" if self.name else "a call"
        return f"{heading} -> {self.error or 'result'}\n{self.output}"


@dataclass(frozen=True)
class EndState:
    """What a task's tests made of the files that an episode left."""

    value: float | None
    """None if they gave no verdict, which earns 0."""
    summary: str
    output: str = ""

    @property
    def reward(self) -> float:
        return self.value or 0.0

    def __str__(self) -> str:
        return f"{self.reward:g}. {self.summary}\n{self.output}".rstrip()


@dataclass
class Turn:
    """One reply of the model, in the tokens that it read and sampled."""

    messages: list[Json]
    prompt_ids: Sequence[int]
    """These two are the whole prompt or, if it `continues`, what it adds."""
    continues: bool
    """The prompt starts with the prompt and the completion of the step before, token for token."""
    reply: str
    completion_ids: Sequence[int]
    logprobs: Sequence[float]
    is_cut: bool = False
    entropy: float | None = None
    reward: float | None = None
    """None if only the whole trajectory has one."""
    policy_version: int | None = None
    """That of its first token. A trace may lack it, and then its episode's holds for every token."""
    later_versions: Sequence[tuple[int, int]] = ()
    """For each time that new weights arrived during the reply: their first token, and their version."""
    calls: Sequence[CallRecord] = ()

    def tokens_by_version(self) -> Iterator[tuple[int, int]]:
        """Each version of the weights that sampled it, with its number of tokens."""
        if self.policy_version is None:
            return
        start, version = 0, self.policy_version
        for end, following in (*self.later_versions, (len(self.completion_ids), version)):
            if end > start:
                yield version, end - start
            start, version = end, following


@dataclass
class Trajectory:
    """The turns of one role in one episode, and their reward."""

    role: str
    steps: list[Turn] = field(default_factory=list)
    reward: float | None = None
    """With None it is not trained on."""
    flaw: Flaw | None = None
    """With one, it counts as the worst of those that it is compared with."""
    valued: dict[str, bool] = field(default_factory=dict)
    """For each of the user's reward functions, whether it gave the reply that was graded last a value."""

    def prompts(self) -> Iterator[list[int]]:
        """The whole prompt of each step."""
        ids: list[int] = []
        for step in self.steps:
            ids = [*(ids if step.continues else ()), *step.prompt_ids]
            yield ids
            ids = [*ids, *step.completion_ids]

    def shown_steps(self) -> Iterator[tuple[Sequence[Json], Turn]]:
        """Each step, after the messages that a reader needs. The calls of the step before say the rest."""
        for at, step in enumerate(self.steps):
            yield () if at and self.steps[at - 1].calls else step.messages, step

    def _last_sequence(self) -> list[Turn]:
        start = max((at for at, step in enumerate(self.steps) if not step.continues), default=0)
        return self.steps[start:]

    def add(self, messages: Sequence[Json], rollout: Rollout, reply: str) -> Turn:
        """Takes all the prompt's messages."""
        earlier, prompt = self._last_sequence(), list(rollout.prompt_ids)
        before = [token for step in earlier for token in (*step.prompt_ids, *step.completion_ids)]
        continues = 0 < len(before) < len(prompt) and prompt[: len(before)] == before
        answered = sum(len(step.messages) + 1 for step in earlier)
        step = Turn(
            list(messages[answered:] if continues else messages),
            array("i", prompt[len(before) :] if continues else prompt),
            continues,
            reply,
            array("i", rollout.completion_ids),
            array("f", rollout.logprobs or ()),
            rollout.is_cut,
            rollout.entropy,
            policy_version=rollout.policy_version,
            later_versions=[(first, version) for first, version in rollout.later_versions],
        )
        self.steps.append(step)
        return step


@dataclass(frozen=True)
class Verdict:
    """How a try went. Its rewards are in its trajectories."""

    ending: Ending
    is_success: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    blame: Blame = "model"
    """For the error, if there is one."""


@dataclass(frozen=True)
class Episode:
    """One play of a task."""

    task: str
    tag: str
    """The environment or the workflow."""
    group: int
    policy_version: int
    """That of its oldest token."""
    trajectories: list[Trajectory]
    ending: Ending
    is_success: bool = False
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    tries: int = 1
    seconds: float = 0.0
    blame: Blame | None = None
    end_state: EndState | None = None

    @property
    def rewarded(self) -> list[Trajectory]:
        return [each for each in self.trajectories if each.reward is not None and each.steps]

    @property
    def reward(self) -> float | None:
        """That of its last trajectory, such as a judge's. With None the episode is out of its group."""
        return self.rewarded[-1].reward if self.rewarded else None

    @property
    def is_judged(self) -> bool:
        """Whether it says something of the model. An error that the model caused is a failure."""
        return not self.error or self.blame == "model"

    @property
    def steps(self) -> list[Turn]:
        return [step for trajectory in self.trajectories for step in trajectory.steps]

    @property
    def entropy(self) -> float | None:
        """The mean over its tokens."""
        known = [(step.entropy, len(step.completion_ids)) for step in self.steps if step.entropy is not None]
        return sum(value * n for value, n in known) / sum(n for _, n in known) if known else None

    def outline(self) -> "Episode":
        """A copy with its rewards and lengths, and no text or tokens. It is all that decisions need."""

        def blank(turn: Turn) -> Turn:
            prompt, completion = range(len(turn.prompt_ids)), range(len(turn.completion_ids))
            return replace(
                turn,
                messages=[],
                reply="",
                prompt_ids=prompt,
                completion_ids=completion,
                logprobs=(),
                calls=(),
            )

        outlines = [replace(each, steps=list(map(blank, each.steps))) for each in self.trajectories]
        return replace(self, trajectories=outlines, end_state=None)

    def transcript(self) -> tuple[str, str]:
        """The first message that the model answered, and all that followed."""
        parts = [
            part
            for trajectory in self.trajectories
            for messages, step in trajectory.shown_steps()
            for part in (
                *(str(message.get("content")) for message in messages[-1:]),
                f"[{trajectory.role}] {step.reply}",
                *(f"[tool] {call}" for call in step.calls),
            )
        ]
        if self.end_state:
            parts.append(f"[tests] {self.end_state}")
        return "".join(parts[:1]), "\n\n".join(parts[1:])
