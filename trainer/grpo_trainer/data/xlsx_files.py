"""The rows of an Excel workbook. Every cell becomes the text that was typed into it."""

import re
import warnings
import zipfile
import zlib
from collections.abc import Collection, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import IO, Any

import openpyxl
from openpyxl.utils.escape import unescape

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_trainer.data.limits import require_modest_growth
from grpo_trainer.data.tables import HEADER_WITHIN, header_among, under_header, wanted_among

_LITERALS = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
_UNREADABLE = (zipfile.BadZipFile, zlib.error, KeyError, ValueError, SyntaxError, OSError, EOFError)


def _number(value: float, number_format: str) -> str:
    """With the format's leading zeros, per cent sign or fraction, but never rounded to it."""
    layout = _LITERALS.sub("", number_format).partition(";")[0]
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel keeps 15 digits
    if "%" in layout:
        return f"{(exact * 100).normalize():f}%"
    if "/" in layout and abs((fraction := Fraction(exact).limit_denominator(1000)) - value) < 1e-12:
        return str(fraction)
    if re.fullmatch("00+", layout) and exact == int(exact):
        return f"{int(exact):0{len(layout)}d}"
    return f"{exact:f}"


def _text(cell: Any) -> str:
    value = cell.value
    if value is None or cell.data_type == "e":  # an error, such as #N/A
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    return str(unescape(str(value))).replace("\r\n", "\n")


def _doubt(cell: Any, formula: Any) -> str | None:
    """Why what was typed cannot be known, and the fix. `formula` is the same cell, read as written."""
    if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
        return "a formula with no stored result. Open the file in a spreadsheet program and save it"
    is_moment = isinstance(cell.value, date | time | timedelta)
    if is_moment and not cell.number_format.replace("\\", "").lower().startswith("yyyy-mm-dd"):
        return (
            f"the date or time {_text(cell)}, as Excel makes of 1/2 or 3:4. Format the column as text, and "
            "type the value again"
        )
    return None


def _top(sheet: Any) -> list[list[str]]:
    sheet.reset_dimensions()  # some programs state too few rows
    return [list(map(_text, row)) for row in islice(sheet.iter_rows(), HEADER_WITHIN)]


def _chosen_sheet(book: Any, path: Path, wanted: Collection[str]) -> tuple[str, int] | None:
    """The visible sheet that has the wanted columns, and the position of its header."""
    fits = {}
    for sheet in book.worksheets:
        if sheet.sheet_state == "visible" and any(map(any, top := _top(sheet))):
            at = header_among(top, wanted)
            fits[sheet.title, at] = wanted_among(top[at], wanted)
    best = [found for found, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1 and (fits[best[0]] or not wanted):
        raise InputError(
            f"{path}: the sheets {' and '.join(repr(title) for title, _ in best)} have the same columns, so "
            "either may be meant. Keep one, or hide the others."
        )
    return best[0] if best else None


def _records(
    values: Any, formulas: Any, header: int, path: Path, wanted: Collection[str]
) -> Iterator[tuple[int, list[str]]]:
    formulas.reset_dimensions()
    rows = enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1)
    used: list[int] | None = None
    for number, (cells, as_written) in islice(rows, header, None):
        texts = list(map(_text, cells))
        if used is None:
            used = [at for at, name in enumerate(texts) if wanted_among([name], wanted)]
        for at in used:
            if at < len(cells) and (doubt := _doubt(cells[at], as_written[at])):
                raise InputError(f"{path}, cell {as_written[at].coordinate}: it holds {doubt}.")
        yield number, texts


def xlsx_rows(data: IO[bytes], path: Path, wanted: Collection[str]) -> Iterator[tuple[int, Json]]:
    """Each row with its number in the sheet. `wanted` are the columns that will be read."""
    warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which hold no data
    try:
        parts = zipfile.ZipFile(data).infolist()
        packed, whole = sum(part.compress_size for part in parts), sum(part.file_size for part in parts)
        require_modest_growth(packed, whole, path, "Save the sheet as CSV")
        values = openpyxl.load_workbook(data, read_only=True, data_only=True)
        formulas = openpyxl.load_workbook(data, read_only=True)
        if chosen := _chosen_sheet(values, path, wanted):
            title, header = chosen
            records = _records(values[title], formulas[title], header, path, wanted)
            yield from under_header(records, f"{path}, row")
    except _UNREADABLE as error:
        raise InputError(
            f"{path}: not an Excel workbook ({error}). Save it as .xlsx, with no password."
        ) from None
