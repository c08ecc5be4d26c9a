"""What the orchestrator needs of whatever plays its groups, be it in lockstep or ahead of training."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.rollout import Engine
from grpo_trainer.orchestrator.source import Shown, Source
from grpo_trainer.orchestrator.task_order import Bookmark, Task, TaskOrder
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.stopping import StopAgreed, Stopper


@dataclass(frozen=True)
class Member:
    """An episode of a group. Every rank has its outline, and only the rank that played it has the rest."""

    outline: Episode
    whole: Episode | None = None
    shown: Shown | None = None

    @classmethod
    def settled(cls, outline: Episode, whole: Episode, shown: Shown) -> "Member":
        """A trajectory with a flaw gets its reward from the `outline`, which has been held to its group."""
        pairs = zip(whole.trajectories, outline.trajectories, strict=True)
        trajectories = [replace(own, reward=judged.reward, flaw=judged.flaw) for own, judged in pairs]
        if shown.messages is None:
            shown = replace(shown, rewards={"episode": outline.reward})
        return cls(outline, replace(whole, trajectories=trajectories), shown)


@dataclass(frozen=True)
class PlayedGroup:
    task: Task
    members: Sequence[Member]

    @property
    def outlines(self) -> list[Episode]:
        return [member.outline for member in self.members]


@dataclass(frozen=True)
class Supplied:
    """The groups of one batch."""

    sampled: Sequence[PlayedGroup]
    used: Sequence[PlayedGroup]
    """Dynamic sampling has chosen these from the `sampled`."""
    counts: Counter[str]
    """Of mishaps in grading."""
    logged: Sequence[tuple[str, float]]
    """Metrics from users' rewards."""
    metrics: Mapping[str, float]
    before: Bookmark
    """A run that resumes from here plays this batch's tasks again."""
    after: Bookmark
    """A run that resumes from here plays every task that this batch has left."""


@dataclass
class Supply(ABC):
    """Every rank makes each call, and gets the same outlines."""

    spec: GRPORunSpec
    sources: Sequence[Source]
    order: TaskOrder
    engine: Engine
    ranks: Ranks
    reporter: Reporter
    stopper: Stopper

    @abstractmethod
    def take(self, batch: int, trainer_state: Any, *, may_stop: bool) -> Supplied:
        """The engine has the weights of the state's step. Raises StopAgreed only if it `may_stop`."""

    @abstractmethod
    def close(self) -> None:
        """Gives up whatever is still being played. It is no collective call."""


def stop_if_asked(stopper: Stopper, *, may_stop: bool) -> None:
    """Also where ranks wait for each other, with no time-out."""
    if stopper.is_agreed() and may_stop:
        raise StopAgreed


def remember(order: TaskOrder, verdicts: Iterable[tuple[PlayedGroup, bool]]) -> None:
    """Tells the memory of prompts whether each group has taught nothing."""
    order.remember(
        (group.task, is_useless)
        for group, is_useless in verdicts
        if any(episode.reward is not None for episode in group.outlines)  # an outage says nothing of it
    )
