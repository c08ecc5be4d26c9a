"""Sokoban. A puzzle is made by pulling its boxes off their targets, so each can be solved."""

import random
from collections.abc import Iterator

from grpo_trainer.environments import Transition
from grpo_trainer.environments.grids import DIRECTIONS, Cell, drawn, moved

_WALL_CHANCE = 0.2
_MOVED, _PLACED, _FINISHED = -0.1, 1, 10
_STATES_SEARCHED, _ROOMS_TRIED = 2000, 200

_State = tuple[Cell, tuple[Cell, ...]]
"""The player, and the boxes in order."""


def _predecessors(state: _State, floor: set[Cell]) -> Iterator[_State]:
    """Yields the states from which one action leads to this one."""
    player, boxes = state
    for direction in DIRECTIONS:
        back, ahead = moved(player, direction, -1), moved(player, direction)
        if back in floor and back not in boxes:
            yield back, boxes
            if ahead in boxes:
                yield back, tuple(sorted(player if box == ahead else box for box in boxes))


class Sokoban:
    instruction = (
        "Play Sokoban: push every box onto a target. You push a box by walking into it. You cannot pull "
        "one, or push one into a wall or another box. Symbols: # wall, _ floor, O target, X box, "
        "√ box on a target, P you, S you on a target."
    )
    actions = tuple(DIRECTIONS)

    def __init__(self, size: int = 6, boxes: int = 1, coordinates: bool = False, budget: int = 10) -> None:
        """Every puzzle can be solved in `budget` actions."""
        self._size, self._count, self._coordinates, self._budget = size, boxes, coordinates, budget

    def _start_in(self, floor: set[Cell], targets: tuple[Cell, ...], chance: random.Random) -> _State | None:
        """Walks backwards from the solved room, breadth first, and takes a start with no box in place."""
        beside = {moved(target, direction) for target in targets for direction in DIRECTIONS}
        front = [(cell, targets) for cell in sorted(beside & floor - set(targets))]
        seen, starts = set(front), list[_State]()
        for _ in range(self._budget):
            front = list(
                dict.fromkeys(s for state in front for s in _predecessors(state, floor) if s not in seen)
            )
            if len(front) > (most := _STATES_SEARCHED // 10):  # go on from those with most boxes pulled off
                chance.shuffle(front)
                front = sorted(front, key=lambda state: len(set(state[1]) & set(targets)))[:most]
            seen.update(front)
            starts += [state for state in front if not set(state[1]) & set(targets)]
            if not front or len(starts) > _STATES_SEARCHED:
                break
        return chance.choice(starts) if starts else None

    def reset(self, seed: int) -> str:
        chance, inner = random.Random(seed), range(1, self._size - 1)
        for _ in range(_ROOMS_TRIED):
            cells = [(row, column) for row in inner for column in inner if chance.random() >= _WALL_CHANCE]
            if len(cells) > self._count:
                self._floor, self._targets = set(cells), tuple(sorted(chance.sample(cells, self._count)))
                if start := self._start_in(self._floor, self._targets, chance):
                    self._player, self._boxes = start[0], set(start[1])
                    return self._observation()
        raise ValueError(
            f"no room of size {self._size} was found whose {self._count} boxes take at most {self._budget} "
            "actions; raise maxActions, or lower boxes"
        )

    def _symbol(self, cell: Cell) -> str:
        if cell not in self._floor:
            return "#"
        is_target = cell in self._targets
        if cell == self._player:
            return "S" if is_target else "P"
        if cell in self._boxes:
            return "√" if is_target else "X"
        return "O" if is_target else "_"

    def _observation(self) -> str:
        listed = {"Targets": self._targets, "Boxes": tuple(self._boxes), "You": (self._player,)}
        return drawn(self._size, self._symbol, listed if self._coordinates else None)

    def step(self, action: str) -> Transition:
        ahead, beyond = moved(self._player, action), moved(self._player, action, 2)
        placed = len(self._boxes.intersection(self._targets))
        if ahead in self._boxes and beyond in self._floor - self._boxes:
            self._boxes = self._boxes - {ahead} | {beyond}
        if has_moved := ahead in self._floor - self._boxes:
            self._player = ahead
        gained, is_done = (
            len(self._boxes.intersection(self._targets)) - placed,
            self._boxes == set(self._targets),
        )
        reward = _MOVED + _PLACED * gained + (_FINISHED if is_done else 0)
        return Transition(
            self._observation(), reward, is_over=is_done, is_success=is_done, is_effective=has_moved
        )
