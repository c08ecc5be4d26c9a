"""Reads a data file of any format, row by row."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.text import decoded, open_bytes
from grpo_trainer.data.cells import without_nan
from grpo_trainer.data.json_files import json_rows
from grpo_trainer.data.limits import require_modest_growth

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet")
TABLES = (".csv", ".tsv", ".xlsx")
"""The formats whose cells are all text, and in which empty text is an empty cell."""
_COMPRESSIONS = (".gz", ".zst", ".bz2", ".xz")
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class NumberedRows:
    unit: str
    """What the numbers count: "line" or "row"."""
    rows: Iterable[tuple[int, Json]]


def format_of(path: Path) -> str:
    """The ending of the name, before that of a compression."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


def _blocks(data: IO[bytes], path: Path) -> Iterator[bytes]:
    try:
        with xopen(data, "rb", threads=0) as plain:
            yield from iter(lambda: plain.read(_BLOCK_BYTES), b"")
    except Exception as error:  # each library that xopen chooses from has errors of its own
        raise InputError(f"{path}: it cannot be decompressed ({error}). Copy or compress it again.") from None


@contextmanager
def _plain(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes. Those of a compressed file are unpacked into a scratch file."""
    with open_bytes(path) as data:
        if path.suffix.lower() not in _COMPRESSIONS:
            yield data
            return
        packed_bytes = os.fstat(data.fileno()).st_size
        with tempfile.TemporaryFile() as copy:
            for block in _blocks(data, path):
                copy.write(block)
                require_modest_growth(packed_bytes, copy.tell(), path, "Decompress it first")
            copy.seek(0)
            yield copy


@contextmanager
def parquet_file(source: Path | IO[bytes], path: Path) -> Iterator[Any]:
    try:
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise InputError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow.") from None
    try:
        with pyarrow.parquet.ParquetFile(source) as file:
            yield file
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a Parquet file ({error}). Write it again.") from None


@contextmanager
def open_rows(path: Path, wanted: Collection[str] = ()) -> Iterator[NumberedRows]:
    """Opens a data file as numbered rows. A name with no known ending, as a pipe has, stands for JSON Lines.

    `wanted` are the columns that will be read. They tell a header from a title, and one sheet from another.
    """
    ending = format_of(path)
    with _plain(path) as data:
        if ending == ".parquet":
            with parquet_file(data, path) as table:
                rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
                yield NumberedRows("row", enumerate(map(without_nan, rows), 1))
        elif ending == ".xlsx":
            from grpo_trainer.data.xlsx_files import xlsx_rows  # openpyxl is slow to import

            yield NumberedRows("row", xlsx_rows(data, path, wanted))
        elif ending in (".csv", ".tsv"):
            from grpo_trainer.data.csv_files import csv_rows  # and so is CleverCSV

            with decoded(data, path) as file:
                yield NumberedRows("line", csv_rows(file, path, wanted))
        else:
            with decoded(data, path) as file:
                yield NumberedRows(*json_rows(file, path, is_document=ending == ".json"))
