"""What the orchestrator needs of a source of tasks, be they single answers or episodes of many turns."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from grpo_api.sources import SourceSpec
from grpo_trainer.core.advantages import Credit
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed, RewardError, RunFailure
from grpo_trainer.core.filters import Group
from grpo_trainer.core.rollout import Sampler
from grpo_trainer.episodes.pool import Order
from grpo_trainer.rewards.mishaps import Tally


@contextmanager
def naming_errors(source: SourceSpec) -> Iterator[None]:
    """What ends the run within it says which source of a mixture is at fault."""
    try:
        yield
    except (RunFailure, RewardError, EpisodesFailed) as error:
        error.args = (source.named_in(str(error)),)
        raise


@dataclass(frozen=True)
class Assignment:
    """One episode for this rank to play."""

    task: int
    group: int
    seed: int


@dataclass(frozen=True)
class Shown:
    """An episode as people read it, in samples and in the table of completions."""

    prompt: str
    completion: str
    rewards: Mapping[str, float | None]
    messages: Sequence[Mapping[str, Any]] | None = None
    """The whole prompt of a single answer."""
    columns: Mapping[str, Any] = field(default_factory=dict)
    """What users' rewards have logged for it."""


@dataclass(frozen=True)
class Graded:
    """The episodes of one play, in the order of their assignments."""

    episodes: Sequence[Episode]
    shown: Sequence[Shown]
    counts: Mapping[str, float] = field(default_factory=dict)
    """Of mishaps, over all ranks that have graded together."""
    logged: Sequence[tuple[str, float]] = ()
    """Metrics from users' rewards, over the same ranks."""


@dataclass(frozen=True)
class Judgement:
    """What a source makes of its episodes in a batch."""

    credits: Sequence[Credit | None]
    """For each episode in use. None keeps it out of the update, though it has counted in its group."""
    metrics: Mapping[str, float]


class Play(Protocol):
    """Assignments of one source, under way: this rank's share of a round, or one whole group."""

    @property
    def orders(self) -> Sequence[Order]:
        """The episodes that run code of their own. All sources share one pool for them."""

    @property
    def answered(self) -> Future[None]:
        """It is done once the requests that the play has submitted itself are all answered."""

    def grade(self, played: Sequence[Episode], trainer_state: Any) -> Graded:
        """Every rank calls this, on its main thread. `played` has an episode for each of `orders`."""


class Source(Protocol):
    """It decides from outlines of episodes, which every rank has, and so all decide alike."""

    settings: SourceSpec
    size: int | None
    """Its prompts. None if it never runs out."""

    def start(self, assignments: Sequence[Assignment], sampler: Sampler) -> Play: ...

    def grade_groups(
        self, groups: Sequence[tuple[Any, Sequence[Episode]]], trainer_state: Any
    ) -> list[Graded]:
        """Takes its own plays of one whole group each, with their episodes. It is no collective call."""

    def is_useless(self, group: Group) -> bool:
        """Whether dynamic sampling should replace the group."""

    def judge(
        self, sampled: Sequence[Episode], used: Sequence[Episode], tallies: Sequence[Tally]
    ) -> Judgement:
        """Dynamic sampling has chosen the `used` from the `sampled`. `tallies` are those of all ranks."""

    def take_tallies(self) -> list[Tally]:
        """How its rewards have fared on this rank since the last call."""
