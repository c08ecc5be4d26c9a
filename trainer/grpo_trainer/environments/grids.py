"""What the games on a grid share."""

from collections.abc import Callable, Iterable, Mapping

Cell = tuple[int, int]
"""Row and column."""
DIRECTIONS = {"Up": (-1, 0), "Down": (1, 0), "Left": (0, -1), "Right": (0, 1)}


def moved(cell: Cell, direction: str, steps: int = 1) -> Cell:
    down, right = DIRECTIONS[direction]
    return cell[0] + steps * down, cell[1] + steps * right


def drawn(size: int, symbol: Callable[[Cell], str], listed: Mapping[str, Iterable[Cell]] | None) -> str:
    """Draws the grid, and below it the positions of what is `listed`."""
    lines = ["".join(symbol((row, column)) for column in range(size)) for row in range(size)]
    for name, cells in (listed or {}).items():
        lines.append(f"{name}: {', '.join(map(str, sorted(cells))) or 'none'}")
    return "\n".join(lines)
