"""Which tasks each batch plays. Its state is a checkpoint's place in the data."""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import torch

from grpo_api.training import PromptMemory
from grpo_trainer.core.rollout import seed_of


@dataclass(frozen=True)
class Task:
    source: int
    index: int
    """Among the source's prompts, or the number of a puzzle."""


@dataclass(frozen=True)
class Stock:
    """What a source has to draw from."""

    size: int | None
    """None for an environment, which never runs out."""
    weight: float = 1


@dataclass
class Place:
    """Where a source stands."""

    epoch: int = 0
    drawn: int = 0
    """Within the epoch."""
    credit: float = 0
    """How far it is behind its share of the tasks."""
    useless: dict[int, int] = field(default_factory=dict)
    """By task: how many of its latest groups, in a row, have taught nothing."""


@dataclass(frozen=True)
class Bookmark:
    """All that a run needs to go on with its tasks."""

    places: list[Place]
    backlog: list[Task]
    """The tasks that have been drawn, but not trained on."""


@lru_cache(maxsize=32)
def _shuffled(count: int, seed: int) -> torch.Tensor:
    """The first epoch's order is TRL's."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


@dataclass
class TaskOrder:
    """A run's only source gives whole batches: prompts that fill none sit that epoch out."""

    stocks: Sequence[Stock]
    per_batch: int
    seed: int
    is_shuffled: bool = True
    memory: PromptMemory | None = None
    spare_puzzles_from: int = 0
    """Further rounds take an environment's puzzles from beyond this many, which are the batches' own."""
    places: list[Place] = field(init=False)
    backlog: list[Task] = field(init=False, default_factory=list)
    """The tasks that an earlier attempt has left. They are drawn first."""

    def __post_init__(self) -> None:
        self.places = [Place() for _ in self.stocks]

    def skip(self, batches: int) -> None:
        """Moves a run's only source to where it is after that many batches, if none was passed over."""
        (stock,), drawn = self.stocks, batches * self.per_batch
        self.places = [Place(*divmod(drawn, self._usable(stock.size)) if stock.size else (0, drawn))]

    def bookmark(self, untrained: Sequence[Task] = ()) -> Bookmark:
        """`untrained` are the tasks that have been drawn, and that a resumed run should draw again."""
        places = [replace(place, useless=dict(place.useless)) for place in self.places]
        return Bookmark(places, [*untrained, *self.backlog])

    def draw(self, batch: int, count: int | None = None) -> list[Task]:
        """Gives a batch's worth of tasks, or `count`."""
        chance, count = random.Random(seed_of(self.seed, batch)), self.per_batch if count is None else count
        left, self.backlog = self.backlog[:count], self.backlog[count:]
        return left + [self._next_task(self._next_source(), chance) for _ in range(count - len(left))]

    def spares(self, tasks: Sequence[Task], batch: int, round_: int) -> list[Task]:
        """For dynamic sampling: one from the same source for each task. The epoch's order stays as it is."""
        chance, spares = random.Random(seed_of(self.seed, batch, round_)), []
        for source, stock in enumerate(self.stocks):
            own = [task.index for task in tasks if task.source == source]
            if stock.size is None:
                indices = [index + round_ * self.spare_puzzles_from for index in own]
            else:
                indices = self._at_random(source, stock.size, len(own), chance)
            spares += [Task(source, index) for index in indices]
        return spares

    def spare_for(self, task: Task, batch: int, serial: int) -> Task:
        """The same for one task, which may be a spare itself. `serial` tells a batch's spares apart."""
        if (size := self.stocks[task.source].size) is None:
            return Task(task.source, task.index + self.spare_puzzles_from)
        chance = random.Random(seed_of(self.seed, batch, 0, serial))
        return Task(task.source, self._at_random(task.source, size, 1, chance)[0])

    def remember(self, results: Iterable[tuple[Task, bool]]) -> None:
        """Takes the task of each group that was played, and whether the group taught nothing."""
        for task, was_useless in results if self.memory else ():
            streaks = self.places[task.source].useless
            if was_useless and self.stocks[task.source].size is not None:
                streaks[task.index] = streaks.get(task.index, 0) + 1
            else:
                streaks.pop(task.index, None)

    @property
    def set_aside(self) -> int:
        """The prompts that are seldom sampled at present."""
        limit = self.memory.groups if self.memory else 0
        return sum(streak >= limit for place in self.places for streak in place.useless.values())

    def _usable(self, size: int) -> int:
        gives_whole_batches = len(self.stocks) == 1 and size >= self.per_batch
        return size - size % self.per_batch if gives_whole_batches else size

    def _next_source(self) -> int:
        """Smooth weighted round robin: no source is ever more than a task or so from its share."""
        total = sum(stock.weight for stock in self.stocks)
        for place, stock in zip(self.places, self.stocks, strict=True):
            place.credit += stock.weight / total
        source = max(range(len(self.places)), key=lambda at: self.places[at].credit)
        self.places[source].credit -= 1
        return source

    def _next_task(self, source: int, chance: random.Random) -> Task:
        place, size = self.places[source], self.stocks[source].size
        while True:
            if size is not None and place.drawn >= self._usable(size):
                place.epoch, place.drawn = place.epoch + 1, 0
            index = place.drawn
            place.drawn += 1
            if size is not None and self.is_shuffled:
                seed = seed_of(self.seed, source) if source else self.seed
                index = int(_shuffled(size, seed + place.epoch)[index])
            if self._is_taken(source, index, chance):
                return Task(source, index)

    def _at_random(self, source: int, size: int, count: int, chance: random.Random) -> list[int]:
        indices: list[int] = []
        while missing := count - len(indices):
            drawn = chance.sample(range(size), min(missing, size))
            indices += [index for index in drawn if self._is_taken(source, index, chance)]
        return indices

    def _is_taken(self, source: int, index: int, chance: random.Random) -> bool:
        if self.memory is None or self.places[source].useless.get(index, 0) < self.memory.groups:
            return True
        return chance.random() < self.memory.chance
