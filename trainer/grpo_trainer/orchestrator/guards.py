"""Ends a run in which a source fails batch after batch."""

from collections import Counter
from collections.abc import Iterable, Sequence

from grpo_api.sources import SourceSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed
from grpo_trainer.rewards.mishaps import FailureWatch, Tally

# One batch can fail for the sake of its tasks.
_LOST_BATCHES = 3


def _graded(tallies: Iterable[Tally]) -> int:
    """The number of completions, each of which several rewards may have graded."""
    by_reward = Counter[str]()
    for tally in tallies:
        by_reward[tally.label] += tally.graded
    return max(by_reward.values(), default=0)


class Guard:
    """A mixture's source may have one task in a batch, so its episodes add up until they would fill one."""

    def __init__(self, source: SourceSpec) -> None:
        spec = source.spec
        self._least = spec.batch_size if source.name else 0
        self._watches_episodes, self._failures = spec.has_episodes, FailureWatch(spec.batches)
        self._limit, self._lost_batches = min(_LOST_BATCHES, spec.batches or _LOST_BATCHES), 0
        self._episodes: list[Episode] = []
        self._tallies: list[Tally] = []
        self._least_graded = spec.batch_size if spec.max_staleness else 0
        self._unjudged: list[Tally] = []

    def note(self, episodes: Sequence[Episode], tallies: Sequence[Tally]) -> None:
        """Takes what all ranks have sampled of the source, so that all raise together."""
        self._episodes += episodes
        self._tallies += tallies
        if len(self._episodes) < self._least:
            return
        episodes, tallies, self._episodes, self._tallies = self._episodes, self._tallies, [], []
        self._note_grades(tallies)
        is_lost = self._watches_episodes and all(each.error or each.reward is None for each in episodes)
        self._lost_batches = self._lost_batches + 1 if is_lost else 0
        if self._lost_batches >= self._limit:
            last = episodes[-1]
            raise EpisodesFailed(
                f"No episode of the last {self._lost_batches} batches has earned a reward. That of "
                f"{last.task} ended with {last.ending}. {last.error or ''}"
            )

    def _note_grades(self, tallies: Sequence[Tally]) -> None:
        """With overlap, any number of completions may have been graded since the last batch.

        Each batch's worth counts once, so a few neither end the run nor break a streak.
        """
        self._unjudged += tallies
        batches = _graded(self._unjudged) // self._least_graded if self._least_graded else 1
        for _ in range(batches):
            self._failures.note_batch(self._unjudged)
        if batches:
            self._unjudged = []
