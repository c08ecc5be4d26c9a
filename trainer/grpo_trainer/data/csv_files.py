"""The rows of a CSV file. Every cell stays the text that it is."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import clevercsv

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_trainer.data.limits import MAX_LINE_CHARACTERS, lines_of
from grpo_trainer.data.tables import HEADER_WITHIN, header_among, under_header, wanted_among

_SEPARATORS = [",", ";", "\t", "|"]
_NO_SEPARATOR = "\uffff"  # no text has this character, so each line is one cell
_HEADER_CHARACTERS = 4000
_CELL = re.compile(r'"([^"]*)"|([^",;\t|]+)')


def _possible_cells(line: str) -> list[str]:
    """The line cut at every separator, which is enough to see whether it names columns."""
    return [quoted or bare for quoted, bare in _CELL.findall(line[:_HEADER_CHARACTERS])]


def _header_position(top: list[str], names: Collection[str]) -> int:
    """The search ends at a cell of several lines below a possible header, since those lines are prose."""
    cells = list(map(_possible_cells, top))
    first = max(range(len(top)), key=lambda at: (wanted_among(cells[at], names) > 0, bool(top[at].strip())))
    end = next((at for at in range(first + 1, len(top)) if top[at].count('"') % 2), len(top))
    return header_among(cells[:end], names)


def _separator(header: str, where: str) -> str:
    """The lines below the header are no evidence: prose, code and formulas are full of commas and bars."""
    dialect = clevercsv.Detector().detect(header.rstrip("\n")[:_HEADER_CHARACTERS], delimiters=_SEPARATORS)
    if dialect is None:
        raise InputError(
            f"{where}: more than one separator fits the header, so the columns cannot be told apart. Put "
            "each column's name in quotes."
        )
    return dialect.delimiter or _NO_SEPARATOR


def _records(
    header: str, lines: Iterator[str], first_line: int, path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Each record with the line on which it starts. The first is the header."""
    separator = _separator(header, f"{path}, line {first_line}")
    # Spaces that start a cell are part of it, as in a line of code, unless the header is spaced out too.
    is_spaced = f"{separator} " in header
    reader = csv.reader(chain([header], lines), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    number, width = first_line, 0
    try:
        for cells in reader:
            width = width or len(cells)
            if any(cell.strip() for cell in cells[width:]):
                raise csv.Error(f"{len(cells)} cells, but the header on line {first_line} has {width}")
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        special = "a quote" if separator == _NO_SEPARATOR else f"{separator!r} or a quote"
        cause = str(error).replace(f"'{_NO_SEPARATOR}'", "the line's end").replace("\t", "\\t")
        raise InputError(
            f"{path}, line {number}: {cause}. A cell that holds {special} must be in quotes, with its own "
            "quotes doubled."
        ) from None


def csv_rows(file: TextIO, path: Path, wanted: Collection[str]) -> Iterator[tuple[int, Json]]:
    """Each row with its line number. `wanted` are columns by which the header is told from a title."""
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = lines_of(file, path)
    top = list(islice(lines, HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    names = {*wanted, *(piece for name in wanted for piece in _possible_cells(name))}
    at = _header_position(top, names)
    yield from under_header(_records(top[at], chain(top[at + 1 :], lines), at + 1, path), f"{path}, line")
