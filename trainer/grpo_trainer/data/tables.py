"""What CSV files and spreadsheets share: a header, perhaps below a title, and rows of text under it."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from grpo_api.base import Json
from grpo_api.errors import InputError

HEADER_WITHIN = 50
"""The lines or rows, from the top, among which the header is looked for."""
_FENCE = "```"  # closes a table that was pasted from a chat


def column_name(cell: str) -> str:
    return cell.strip().lstrip("\ufeff")


def wanted_among(cells: Iterable[str], wanted: Collection[str]) -> int:
    """How many of the wanted columns these cells name. The cell `a` names `a.b` too."""
    names = {column_name(cell).casefold() for cell in cells}
    return sum(name.casefold() in names or name.casefold().partition(".")[0] in names for name in wanted)


def header_among(first_rows: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """The position of the first row that names the most wanted columns.

    If none names any, it is the first with several cells, and so a message can list the columns that exist.
    But if most rows have one cell, the table has one column, and it is the first that is not empty.
    """
    named = [wanted_among(cells, wanted) for cells in first_rows]
    filled = [min(sum(bool(cell.strip()) for cell in cells), 2) for cells in first_rows]
    if not any(named) and filled.count(1) > filled.count(2):
        filled = [min(count, 1) for count in filled]
    return max(range(len(first_rows)), key=lambda at: (named[at], filled[at]))


def under_header(rows: Iterable[tuple[int, Sequence[str]]], where: str) -> Iterator[tuple[int, Json]]:
    """Names the cells by the first row. `where` is a place that lacks only its number.

    Empty rows, copies of the header and columns without a name are passed over.
    """
    rows = iter(rows)
    number, cells = next(rows, (0, ()))
    header = list(map(column_name, cells))
    named = list(filter(None, header))
    if twice := next((name for at, name in enumerate(named) if name in named[:at]), None):
        raise InputError(f"{where} {number}: two columns have the same name, {twice!r}. Rename one.")
    for number, cells in rows:
        padded = [*cells, *[""] * (len(header) - len(cells))]
        row = {name: cell for name, cell in zip(header, padded, strict=False) if name}
        is_header = all(column_name(cell) == name for name, cell in row.items())
        if "".join(row.values()).strip() not in ("", _FENCE) and not is_header:
            yield number, {name: cell or None for name, cell in row.items()}
