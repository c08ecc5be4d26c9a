"""The 2x2x2 Rubik's cube. Face f, in the order U L F R B D, has the stickers 4f to 4f + 3, row by row."""

import numpy as np

from grpo_trainer.environments import Transition

_FACES = ("Up", "Left", "Front", "Right", "Back", "Down")
SOLVED = "".join(colour * 4 for colour in "WOGRBY")
# In a clockwise turn, each sticker moves to the next place of its cycle.
_CYCLES = {
    "U": ((0, 1, 3, 2), (4, 16, 12, 8), (5, 17, 13, 9)),
    "D": ((20, 21, 23, 22), (6, 10, 14, 18), (7, 11, 15, 19)),
    "L": ((4, 5, 7, 6), (0, 8, 20, 19), (2, 10, 22, 17)),
    "R": ((12, 13, 15, 14), (1, 18, 21, 9), (3, 16, 23, 11)),
    "F": ((8, 9, 11, 10), (2, 12, 21, 7), (3, 14, 20, 5)),
    "B": ((16, 17, 19, 18), (0, 6, 23, 13), (1, 4, 22, 15)),
}
MOVES = tuple(face + prime for face in _CYCLES for prime in ("", "'"))


def turned(stickers: str, move: str) -> str:
    result, shift = list(stickers), -1 if move.endswith("'") else 1
    for cycle in _CYCLES[move[0]]:
        for at, place in enumerate(cycle):
            result[cycle[(at + shift) % 4]] = stickers[place]
    return "".join(result)


def is_solved(stickers: str) -> bool:
    """Tells whether each face has one colour, in any orientation."""
    return all(len(set(stickers[start : start + 4])) == 1 for start in range(0, 24, 4))


def scramble(seed: int, depth: int) -> list[str]:
    """Draws the moves as RAGEN draws them, so that a seed is the same puzzle there and here."""
    generator = np.random.default_rng(seed)
    return [MOVES[generator.integers(1, 13) - 1] for _ in range(depth)]


class RubiksCube:
    instruction = (
        "Solve a 2x2 Rubik's cube: turn it until each face has one colour. The colours are W (white), "
        "O (orange), G (green), R (red), B (blue) and Y (yellow). A letter turns that face a quarter "
        "clockwise (Up, Down, Left, Right, Front, Back), and with ' it turns it the other way."
    )
    actions = MOVES

    def __init__(self, scramble_depth: int = 1) -> None:
        self._depth, self._stickers = scramble_depth, SOLVED

    def _observation(self) -> str:
        rows = [f"[{self._stickers[at]}, {self._stickers[at + 1]}]" for at in range(0, 24, 2)]
        return "\n".join(f"{name}: {rows[2 * at]} {rows[2 * at + 1]}" for at, name in enumerate(_FACES))

    def reset(self, seed: int) -> str:
        self._stickers = SOLVED
        for move in scramble(seed, self._depth):
            self._stickers = turned(self._stickers, move)
        return self._observation()

    def step(self, action: str) -> Transition:
        self._stickers = turned(self._stickers, action)
        is_done = is_solved(self._stickers)
        return Transition(self._observation(), float(is_done), is_over=is_done, is_success=is_done)
