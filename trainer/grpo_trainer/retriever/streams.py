"""Plays episodes, one after the other in each stream, and hands out their transitions.

An episode's question and draws follow from its number, and the weights stand still within a step. So all
episodes that the step is sure to need are played side by side, with the outcome that one after the other has.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

import numpy as np

from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.retriever.feedback import Pay
from grpo_trainer.retriever.model import State
from grpo_trainer.retriever.questions import Question, Questions

Policy = Callable[[Sequence[State], Sequence[np.random.Generator]], list[int]]

# What a seed is for. It comes second, since NumPy takes seeds that differ only by trailing zeros as one.
QUESTION, PLACES, PICK, DROPOUT = range(4)


@dataclass(frozen=True)
class Cursor:
    """Where a stream stands between two steps."""

    episode: int = 0
    chosen: tuple[int, ...] = ()
    earned: float = 0.0


@dataclass(frozen=True)
class Transition:
    state: State
    pick: int
    reward: float
    is_last: bool
    earned: float
    """The sum of the episode's rewards so far, with this one."""
    gold: frozenset[int] = frozenset()
    """With a reader, the passages from which it first answered rightly, if it did so within this step."""


@dataclass
class _Episode:
    key: tuple[int, int, int]
    """Rank, stream and number."""
    question: Question
    state: State
    earned: float
    picks_left: int
    transitions: list[Transition] = field(default_factory=list)


class Streams:
    def __init__(self, spec: RetrieverRunSpec, questions: Questions, pay: Pay, rank: int) -> None:
        self._spec, self._questions, self._pay, self._rank = spec, questions, pay, rank
        self._seed = spec.training.seed

    def _opened(self, stream: int, cursor: Cursor) -> _Episode:
        key = (self._rank, stream, cursor.episode)
        draw = np.random.default_rng((self._seed, QUESTION, *key)).integers(len(self._questions))
        question = self._questions[int(draw)]
        picks = min(self._spec.retrieval.picks, len(question.passages))
        if len(cursor.chosen) >= picks or max(cursor.chosen, default=0) >= len(question.passages):
            cursor = Cursor(cursor.episode)  # the data has changed since the checkpoint
        state = State(question.text, question.passages, cursor.chosen, (self._seed, PLACES, *key))
        return _Episode(key, question, state, cursor.earned, picks - len(cursor.chosen))

    def first_states(self, most: int) -> list[State]:
        """The same on every rank."""
        spread = range(0, len(self._questions), -(-len(self._questions) // most))
        return [State(each.text, each.passages) for each in map(self._questions.__getitem__, spread)]

    def _due(self, stream: int, episodes: list[_Episode], room: int) -> Iterator[_Episode]:
        """Those whose next pick falls within the step, however long the episodes before them turn out."""
        for place in count():
            if place == len(episodes):
                episodes.append(self._opened(stream, Cursor(episodes[-1].key[2] + 1)))
            episode = episodes[place]
            if episode.picks_left and len(episode.transitions) < room:
                yield episode
            room -= len(episode.transitions) + episode.picks_left
            if room <= 0:
                return

    def _advance(self, episodes: Sequence[_Episode], policy: Policy) -> None:
        draws = [np.random.default_rng((self._seed, PICK, *e.key, len(e.state.chosen))) for e in episodes]
        picks = policy([episode.state for episode in episodes], draws)
        rewards = self._pay([(e.question, e.state.after(p)) for e, p in zip(episodes, picks, strict=True)])
        for episode, pick, reward in zip(episodes, picks, rewards, strict=True):
            is_done = reward > 0 and self._spec.feedback.stop_when_paid
            episode.picks_left = 0 if is_done else episode.picks_left - 1
            episode.earned += reward
            transition = Transition(episode.state, pick, reward, not episode.picks_left, episode.earned)
            episode.transitions.append(transition)
            episode.state = episode.state.after(pick)

    def _with_gold(self, episode: _Episode) -> list[Transition]:
        gold = episode.question.gold
        if self._spec.trains_with_reader:
            paid = (each for each in episode.transitions if each.reward and each.earned == each.reward)
            gold = frozenset(next(((*each.state.chosen, each.pick) for each in paid), ()))
        return [replace(each, gold=gold) for each in episode.transitions]

    def play(
        self, cursors: Sequence[Cursor], length: int, policy: Policy
    ) -> tuple[list[list[Transition]], list[Cursor]]:
        """The next `length` transitions of each stream, and where the streams then stand."""
        streams = [[self._opened(stream, cursor)] for stream, cursor in enumerate(cursors)]
        while due := [each for n, episodes in enumerate(streams) for each in self._due(n, episodes, length)]:
            self._advance(due, policy)
        ends = [
            Cursor(last.key[2], last.state.chosen, last.earned)
            if last.picks_left
            else Cursor(last.key[2] + 1)
            for *_, last in streams
        ]
        return [
            [each for episode in episodes for each in self._with_gold(episode)] for episodes in streams
        ], ends
