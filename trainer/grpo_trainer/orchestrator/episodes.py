"""Gets each batch of episodes from all ranks: played now or during the last update, and refilled if asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import Credit, credit, penalized
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed
from grpo_trainer.core.filters import grouped, is_useless
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.episodes import metrics
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.orchestrator.rounds import Refill, Rounds
from grpo_trainer.rewards.mishaps import FailureWatch, Tally
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.ranks import Ranks

# One batch can fail for the sake of its tasks.
_LOST_BATCHES = 3
_COUNTED = ("reward_errors", "reward_timeouts", "bad_rows")


@dataclass(frozen=True)
class Tasks:
    batches_per_epoch: int
    jobs: Callable[[int, int], Sequence[Job]]
    """Takes the number of a batch, and the round of dynamic sampling."""
    take_tallies: Callable[[], list[Tally]] = list
    """How a workflow's rewards have fared on this rank since the last call."""


@dataclass(frozen=True)
class PlayedBatch:
    used: list[Episode]
    advantages: list[Credit]
    """For each of the `used`."""
    sampled: list[Episode]
    """With those that dynamic sampling has replaced."""
    metrics: dict[str, float]


@dataclass
class EpisodeCollector:
    """Every rank makes each call, and gets the whole batch."""

    spec: GRPORunSpec
    tasks: Tasks
    rounds: Rounds
    ranks: Ranks
    _ahead: tuple[int, Callable[[], list[Episode]]] | None = None
    _lost: int = 0

    def __post_init__(self) -> None:
        self._failures = FailureWatch(self.spec.batches)

    def _play(self, number: int, round_: int, version: int) -> list[Episode]:
        """This rank's share. With a sidecar it makes no collective call."""
        spec, jobs, size = self.spec, self.tasks.jobs(number, round_), self.spec.algorithm.generations
        start, end = (
            len(jobs) * size * rank // self.ranks.size for rank in (self.ranks.rank, self.ranks.rank + 1)
        )
        orders = [
            Order(
                jobs[at // size],
                round_ * len(jobs) + at // size,
                seed_of(spec.training.seed, number, round_, at),
            )
            for at in range(start, end)
        ]
        with_entropy = bool(spec.episodes.filter and spec.episodes.filter.by.startswith("Entropy"))
        rounds = self.rounds
        pool = Pool(spec.episodes, with_entropy, lambda _: rounds.stopper.check(), rounds.reporter.waiting)
        with rounds.engine.sampler(version) as sampler:
            return pool.play(orders, sampler, version)

    def _round(self, number: int, round_: int, version: int) -> Callable[[], list[Episode]]:
        self.rounds.sync(version)
        return partial(self._play, number, round_, version)

    def _finish(self, play: Callable[[], list[Episode]], *, may_abandon: bool) -> list[Episode]:
        own = self.rounds.finish(play, may_abandon=may_abandon)
        with self.rounds.reporter.doing("generating"):
            return penalized(self.ranks.gather(own))

    def _check_losses(self, episodes: Sequence[Episode]) -> None:
        is_lost = all(episode.error or episode.reward is None for episode in episodes)
        self._lost = self._lost + 1 if is_lost else 0
        if self._lost >= min(_LOST_BATCHES, self.spec.batches or _LOST_BATCHES):
            last = episodes[-1]
            raise EpisodesFailed(
                f"No episode of the last {self._lost} batches has earned a reward. That of {last.task} ended "
                f"with {last.ending}. {last.error or ''}"
            )

    def collect(self, number: int, version: int, *, may_abandon: bool, is_last: bool) -> PlayedBatch:
        """`version` is the number of steps that the weights have taken."""
        ahead, self._ahead = self._ahead, None
        first = ahead[1] if ahead and ahead[0] == number else self._round(number, 0, version)
        sampled = self._finish(first, may_abandon=may_abandon)
        groups, found = grouped(sampled), dict[str, float]()
        if self.spec.rollout.overlap:
            found["sampling/staleness"] = version - sampled[0].policy_version
        if dynamic := self.spec.algorithm.dynamic_sampling:
            refill = Refill(dynamic.max_rounds, [is_useless(group, dynamic) for group in groups])
            for round_ in refill.rounds():
                more = self._finish(self._round(number, round_, version), may_abandon=may_abandon)
                sampled, spare = sampled + more, grouped(more)
                for at, gap in refill.fill([is_useless(group, dynamic) for group in spare]).items():
                    groups[gap] = spare[at]
            found |= refill.metrics
        if tallies := self.ranks.gather(self.tasks.take_tallies()):
            self._failures.note_batch(tallies)
            found |= {f"grading/{event}": sum(each.events[event] for each in tallies) for event in _COUNTED}
        self._check_losses(sampled)
        if self.spec.rollout.overlap and not is_last:
            self._ahead = number + 1, in_background("play", self._round(number + 1, 0, version)).result
        used = [episode for group in groups for episode in group]
        advantages = credit(used, self.spec.episodes.advantages)
        return PlayedBatch(used, advantages, sampled, metrics.of_batch(sampled, used, advantages) | found)
