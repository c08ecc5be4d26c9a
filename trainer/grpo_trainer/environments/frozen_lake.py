"""Gymnasium's FrozenLake, on a random map whose goal can be reached."""

import random
from itertools import product

from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv

from grpo_trainer.environments import Transition
from grpo_trainer.environments.grids import DIRECTIONS, Cell, drawn, moved


def _reachable(start: Cell, ice: set[Cell]) -> set[Cell]:
    found, front = {start}, {start}
    while front := {moved(cell, direction) for cell in front for direction in DIRECTIONS} & ice - found:
        found |= front
    return found


class FrozenLake:
    actions = ("Left", "Down", "Right", "Up")  # in Gymnasium's order

    def __init__(
        self, size: int = 4, hole_chance: float = 0.1, slip_chance: float = 0.2, coordinates: bool = False
    ) -> None:
        self._size, self._hole_chance, self._slip_chance = size, hole_chance, slip_chance
        self._coordinates = coordinates
        self.instruction = (
            "Cross a frozen lake to the goal, and do not fall into a hole. "
            + ("The ice is slippery, so a move may take you sideways. " if slip_chance > 0 else "")
            + "Symbols: P you, _ ice, O hole, G goal, X you in a hole, √ you on the goal."
        )

    def reset(self, seed: int) -> str:
        chance, cells = random.Random(seed), list(product(range(self._size), range(self._size)))
        while True:
            start, self._goal = chance.sample(cells, 2)
            self._holes = {cell for cell in cells if chance.random() < self._hole_chance} - {
                start,
                self._goal,
            }
            if self._goal in _reachable(start, set(cells) - self._holes):
                break
        tiles = dict.fromkeys(self._holes, "H") | {start: "S", self._goal: "G"}
        rows = drawn(self._size, lambda cell: tiles.get(cell, "F"), None).splitlines()
        self._lake = FrozenLakeEnv(desc=rows, success_rate=1 - self._slip_chance)
        self._player = divmod(int(self._lake.reset(seed=seed)[0]), self._size)
        return self._observation()

    def _symbol(self, cell: Cell) -> str:
        has_player = cell == self._player
        if cell == self._goal:
            return "√" if has_player else "G"
        if cell in self._holes:
            return "X" if has_player else "O"
        return "P" if has_player else "_"

    def _observation(self) -> str:
        listed = {"Holes": tuple(self._holes), "Goal": (self._goal,), "You": (self._player,)}
        return drawn(self._size, self._symbol, listed if self._coordinates else None)

    def step(self, action: str) -> Transition:
        state, reward, is_over, *_ = self._lake.step(self.actions.index(action))
        before, self._player = self._player, divmod(int(state), self._size)
        return Transition(
            self._observation(),
            float(reward),
            is_over=bool(is_over),
            is_success=self._player == self._goal,
            is_effective=self._player != before,
        )
