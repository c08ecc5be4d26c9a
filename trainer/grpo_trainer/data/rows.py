"""The rows of a data set, from the Hub or from a file, kept on disk and read by position."""

import csv
import difflib
import glob
import json
import os
import sys
import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from grpo_api.errors import InputError
from grpo_api.text import open_text, read_text
from grpo_api.training import RowSource
from grpo_trainer.data.jsonl import read_jsonl
from grpo_trainer.failures import RunFailure

Row = dict[str, Any]
_DELIMITERS = ",;\t|"


class Rows(Protocol):
    @property
    def columns(self) -> list[str]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def column(self, name: str) -> Iterable[Any]: ...

    def place(self, index: int) -> str:
        """Where a person finds this row."""


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def require_rows(rows: Rows, dataset: RowSource) -> None:
    if not len(rows):
        source = dataset.name or dataset.path
        raise RunFailure("EmptyDataset", f"The data set {source} has no rows. Check spec.dataset.")


def require_column(rows: Rows, column: str, fix: str) -> None:
    """`fix` is the start of a sentence that ends with a column to use."""
    if column not in rows.columns:
        near = difflib.get_close_matches(column, rows.columns, n=1)
        raise RunFailure(
            "MissingColumn",
            f"The data set has no column {column!r}; it has {', '.join(map(repr, rows.columns[:30]))}. "
            f"{fix} to {repr(near[0]) if near else 'one of them'}.",
        )


class _TextRows:
    """Values stay as they were written. Arrow would refuse a column of mixed types, and turn 025 into 25."""

    def __init__(self, path: Path, unit: str, numbered: Iterable[tuple[int, Row]]) -> None:
        self._where = f"{path}, {unit}"
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._numbers = array("Q", [0]), array("Q")
        columns: dict[str, None] = {}
        for number, row in numbered:
            columns |= dict.fromkeys(row)
            self._ends.append(self._ends[-1] + self._file.write(json.dumps(row).encode()))
            self._numbers.append(number)
        self._file.flush()
        self.columns = list(columns)

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        start, end = self._ends[index], self._ends[index + 1]
        row: Row = json.loads(os.pread(self._file.fileno(), end - start, start))
        return dict.fromkeys(self.columns) | row

    def column(self, name: str) -> Iterable[Any]:
        return (self[index][name] for index in range(len(self)))

    def place(self, index: int) -> str:
        return f"{self._where} {self._numbers[index]}"


class _ArrowRows:
    def __init__(self, source: str, table: Any) -> None:
        self._source, self._table = source, table
        self.columns: list[str] = table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Row:
        return dict(self._table[index])

    def column(self, name: str) -> Iterable[Any]:
        return (value for batch in self._table.select_columns([name]).iter(1024) for value in batch[name])

    def place(self, index: int) -> str:
        return f"{self._source}, row {index + 1}"


def _is_array(path: Path) -> bool:
    with open_text(path) as file:
        return file.read(1024).lstrip().startswith("[")


def _json_rows(path: Path) -> Rows:
    try:
        document = json.loads(read_text(path).strip() or "[]", strict=False)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines under another name
            return _TextRows(path, "line", read_jsonl(path))
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend it there."
        ) from None
    if isinstance(document, dict):
        tables = [value for value in document.values() if isinstance(value, list)]
        is_wrapper = len(document) == len(tables) == 1
        document = tables[0] if is_wrapper else [document]
    if not isinstance(document, list) or not all(isinstance(row, dict) for row in document):
        raise InputError(f"{path}: not a list of objects. Write one JSON object for each row.")
    return _TextRows(path, "row", enumerate(document, 1))


def _csv_rows(path: Path) -> Iterator[tuple[int, Row]]:
    csv.field_size_limit(sys.maxsize)
    with open_text(path) as file:
        number, first = next(
            ((n, line) for n, line in enumerate(file, 1) if line.strip(_DELIMITERS + " \n")), (0, "")
        )
        delimiter = max(_DELIMITERS, key=first.count)
        if first.lower().startswith("sep=") and len(first.strip("\n")) == 5:  # Excel's hint
            delimiter, number, first = first[4], number + 1, file.readline()
        header = [
            name.strip() for name in next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])
        ]
        named = list(filter(None, header))
        if len(set(named)) < len(named):
            raise InputError(f"{path}, line {number}: two columns have the same name. Rename one.")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells, but the header on line {number} has {len(header)}")
                if any(cell.strip() for cell in cells):
                    padded = [*cells, *[""] * len(header)]
                    yield (
                        number + reader.line_num,
                        {n: c or None for n, c in zip(header, padded, strict=False) if n},
                    )
        except csv.Error as error:
            raise InputError(
                f"{path}, line {number + reader.line_num}: {error}. The first line must name the columns, "
                f"and a cell that holds {delimiter!r} or a quote must be in quotes."
            ) from None


def _parquet_rows(path: Path) -> Rows:
    import datasets
    import pyarrow
    import pyarrow.parquet

    try:
        if pyarrow.parquet.read_metadata(path).num_rows == 0:
            return _TextRows(path, "row", [])
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a Parquet file ({error}). Write it again.") from None
    return _ArrowRows(str(path), datasets.Dataset.from_parquet(glob.escape(str(path))))


def read_file(path: Path) -> Rows:
    if not path.is_file():
        raise RunFailure(
            "DatasetNotFound",
            f"spec.dataset.path: there is no file {path.absolute()}. Check the path; on a cluster, mount the "
            "file with spec.workers.volumes and volumeMounts.",
        )
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" if not _is_array(path):
            return _TextRows(path, "line", read_jsonl(path))
        case ".json" | ".jsonl" | ".ndjson":
            return _json_rows(path)
        case ".csv" | ".tsv":
            return _TextRows(path, "line", _csv_rows(path))
        case ".parquet":
            return _parquet_rows(path)
    raise InputError(
        f"{path}: the name must end in .jsonl, .json, .csv, .tsv or .parquet. Rename or convert it."
    )


def load_rows(dataset: RowSource) -> Rows:
    if dataset.path is not None:
        return read_file(Path(dataset.path))
    import datasets
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        table = datasets.load_dataset(
            dataset.name, dataset.config, split=dataset.split or "train", revision=dataset.revision
        )
    except (FileNotFoundError, ValueError) as error:
        # `datasets` reports a Hub that does not answer as a missing file, but that is worth another try.
        if LocalEntryNotFoundError.__name__ in str(error):
            raise ConnectionError(f"The Hub did not deliver the data set {dataset.name}.") from error
        raise RunFailure(
            "DatasetNotFound",
            f"spec.dataset: {dataset.name} cannot be loaded: {error} Check name, config, split and revision; "
            "private or gated data needs spec.hub.readSecretName.",
        ) from None
    return _ArrowRows(str(dataset.name), table)
