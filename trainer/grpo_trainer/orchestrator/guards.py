"""Ends a run in which a source fails batch after batch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain

from grpo_api.sources import SourceSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import EpisodesFailed
from grpo_trainer.rewards.mishaps import FailureWatch, Tally

# One batch can fail for the sake of its tasks.
_LOST_BATCHES = 3


def _graded(tallies: Iterable[Sequence[Tally]]) -> int:
    """The number of completions, each of which several rewards may have graded."""
    by_reward = Counter[str]()
    for tally in chain.from_iterable(tallies):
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
        self._recent: list[Sequence[Tally]] = []

    def note(self, episodes: Sequence[Episode], tallies: Sequence[Tally]) -> None:
        """Takes what all ranks have sampled of the source, so that all raise together."""
        self._episodes += episodes
        self._tallies += tallies
        if len(self._episodes) < self._least:
            return
        episodes, tallies, self._episodes, self._tallies = self._episodes, self._tallies, [], []
        self._failures.note_batch(self._of_a_whole_batch(tallies))
        is_lost = self._watches_episodes and all(each.error or each.reward is None for each in episodes)
        self._lost_batches = self._lost_batches + 1 if is_lost else 0
        if self._lost_batches >= self._limit:
            last = episodes[-1]
            raise EpisodesFailed(
                f"No episode of the last {self._lost_batches} batches has earned a reward. That of "
                f"{last.task} ended with {last.ending}. {last.error or ''}"
            )

    def _of_a_whole_batch(self, tallies: Sequence[Tally]) -> Sequence[Tally]:
        """With overlap, a few completions or none may have been graded since the last batch.

        They are judged with the latest before them, so that they neither end the run nor break a streak.
        """
        if not self._least_graded:
            return tallies
        if _graded([tallies]):
            self._recent.append(tallies)
        while _graded(self._recent[1:]) >= self._least_graded:
            del self._recent[0]
        is_enough = _graded(self._recent) >= self._least_graded
        return [tally for each in self._recent for tally in each] if is_enough else []
