"""The rows of a data set, from the Hub or from a file, kept on disk and read by position."""

import difflib
import glob
import json
import os
import tempfile
from abc import ABC, abstractmethod
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_api.base import Json
from grpo_api.errors import InputError, Outage
from grpo_api.pins import is_commit
from grpo_api.training import RowSource
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.cells import Row, spellings, unpacked, without_nan
from grpo_trainer.data.files import FORMATS, NumberedRows, format_of, open_rows, parquet_file
from grpo_trainer.data.harbor import task_folders, task_row
from grpo_trainer.hub.downloads import download_table

__all__ = [
    "BadRows",
    "Row",
    "Rows",
    "hides_outage",
    "load_rows",
    "read_file",
    "require_column",
    "require_rows",
]

_CAUSES_KEPT = 3


class Rows(ABC):
    """A table. Every row has every column, with None where the file has nothing."""

    def __init__(self, columns: list[str], wanted: Collection[str]) -> None:
        self.columns = columns
        """The columns' names as they are written. `has` also knows the other names that find a cell."""
        self._nested: list[str] = []
        self._nested = [name for name in wanted if "." in name and self.has(name)]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _cells(self, index: int) -> Json: ...

    @abstractmethod
    def _cells_of(self, columns: list[str]) -> Iterable[Json]:
        """Yields the cells of every row, with at least these columns."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a person finds this row."""

    def __getitem__(self, index: int) -> Row:
        return Row(self._cells(index), self._nested)

    def _holders(self, name: str) -> list[str]:
        """The columns that this name may mean, or lead into."""
        return [each for each in self.columns if f"{name}.".casefold().startswith(f"{each}.".casefold())]

    def select(self, *names: str) -> Iterator[Row]:
        """Every row, with at least the cells that these names find. Others may hold megabytes of tests."""
        columns = list(dict.fromkeys(column for name in names for column in self._holders(name)))
        return (Row(cells, self._nested) for cells in self._cells_of(columns or self.columns[:1]))

    def has(self, name: str) -> bool:
        if name in Row(dict.fromkeys(self.columns), self._nested):
            return True
        return "." in name and bool(self._holders(name)) and any(name in row for row in self.select(name))


class _TextRows(Rows):
    """Values stay as they were written. Arrow would refuse a column of mixed types, and turn 025 into 25."""

    def __init__(self, path: Path, numbered: NumberedRows, wanted: Collection[str]) -> None:
        self._where = f"{path}, {numbered.unit}"
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._numbers = array("Q", [0]), array("Q")
        columns: dict[str, None] = {}
        for number, row in numbered.rows:
            columns |= dict.fromkeys(row)
            self._ends.append(self._ends[-1] + self._file.write(json.dumps(row).encode()))
            self._numbers.append(number)
        self._file.flush()
        super().__init__(list(columns), wanted)

    def __len__(self) -> int:
        return len(self._numbers)

    def _cells(self, index: int) -> Json:
        start, end = self._ends[index], self._ends[index + 1]
        cells: Json = json.loads(os.pread(self._file.fileno(), end - start, start))
        return dict.fromkeys(self.columns) | cells

    def _cells_of(self, columns: list[str]) -> Iterable[Json]:
        return map(self._cells, range(len(self)))

    def place(self, index: int) -> str:
        return f"{self._where} {self._numbers[index]}"


class _TaskFolders(_TextRows):
    """A folder of Harbor's tasks. It is read once, so a change to it during an attempt has no effect."""

    def __init__(self, path: Path) -> None:
        try:
            self._folders = list(task_folders(path))
        except OSError as error:
            raise InputError(f"{error.filename}: cannot be read: {error.strerror}. Check its mode.") from None
        if not self._folders:
            raise RunFailure(
                "DatasetNotFound",
                f"spec.dataset.path: {path.absolute()} is a folder, and holds no Harbor task, which is a "
                "folder with task.toml. Give a folder of such tasks, or a data file.",
            )
        rows = (task_row(folder, path) for folder in self._folders)
        super().__init__(path, NumberedRows("task", enumerate(rows)), ())

    def place(self, index: int) -> str:
        return str(self._folders[index])


class _ArrowRows(Rows):
    def __init__(self, source: str, table: Any, wanted: Collection[str]) -> None:
        self._source, self._table = source, table
        super().__init__(table.column_names, wanted)

    def __len__(self) -> int:
        return len(self._table)

    def _cells(self, index: int) -> Json:
        return {name: without_nan(value) for name, value in self._table[index].items()}

    def _cells_of(self, columns: list[str]) -> Iterable[Json]:
        for batch in self._table.select_columns(columns).iter(1024):
            for values in zip(*batch.values(), strict=True):
                yield dict(zip(batch, map(without_nan, values), strict=True))

    def place(self, index: int) -> str:
        return f"{self._source}, row {index + 1}"


@dataclass
class BadRows:
    """The rows that were dropped because they cannot be read."""

    count: int = 0
    first: list[str] = field(default_factory=list)
    """The place and the cause of the first few."""

    def add(self, description: str) -> None:
        self.count += 1
        if len(self.first) < _CAUSES_KEPT:
            self.first.append(description)

    def __str__(self) -> str:
        more = self.count - len(self.first)
        return " ".join([*self.first, f"There are {more:,} more."] if more else self.first)


def require_rows(rows: Rows, dataset: RowSource) -> None:
    if not len(rows):
        source = dataset.name or dataset.path
        raise RunFailure("EmptyDataset", f"The data set {source} has no rows. Check spec.dataset.")


def _nested_names(rows: Rows) -> Iterator[str]:
    """The names that lead one level into the objects of the first row."""
    if not len(rows):
        return
    for column, value in rows[0].items():
        if isinstance(inner := unpacked(value), dict):
            yield from (f"{column}.{key}" for key in islice(inner, 10))


def require_column(rows: Rows, column: str, fix: str) -> None:
    """Raises RunFailure if the column is missing.

    `fix` is the start of a sentence that ends with a column to use.
    """
    if rows.has(column):
        return
    names = [*rows.columns, *_nested_names(rows)]
    if len(alike := spellings(column, names)) > 1:
        raise RunFailure(
            "MissingColumn",
            f"The column {column!r} is ambiguous: the data set has {' and '.join(map(repr, alike))}, which "
            f"differ only in letter case. {fix} to one of them.",
        )
    near = difflib.get_close_matches(column, names, n=1)
    listed = ", ".join(f"{name!r:.80}" for name in names[:30])
    raise RunFailure(
        "MissingColumn",
        f"The data set has no column {column!r}; it has {listed}. "
        f"{fix} to {repr(near[0]) if near else 'one of them'}.",
    )


def _parquet_rows(path: Path, wanted: Collection[str]) -> Rows:
    with parquet_file(path, path) as file:
        if file.metadata.num_rows == 0:
            return _TextRows(path, NumberedRows("row", []), wanted)
    import datasets

    return _ArrowRows(str(path), datasets.Dataset.from_parquet(glob.escape(str(path))), wanted)


def read_file(path: Path, wanted: Collection[str] = ()) -> Rows:
    """Loads a local data file. `wanted` are the columns that will be read: see `open_rows`."""
    if not path.is_file():
        raise RunFailure(
            "DatasetNotFound",
            f"spec.dataset.path: there is no file {path.absolute()}. Check the path; on a cluster, mount the "
            "file with spec.workers.volumes and volumeMounts.",
        )
    if format_of(path) not in FORMATS:
        raise InputError(
            f"{path}: the name must end in .jsonl, .json, .csv, .tsv, .xlsx or .parquet, or for compressed "
            "text in one such as .jsonl.gz. Rename or convert it."
        )
    if format_of(path) == ".parquet":
        return _parquet_rows(path, wanted)
    with open_rows(path, wanted) as numbered:
        return _TextRows(path, numbered, wanted)


def _require_commit(table: Any, dataset: RowSource) -> None:
    """Whenever the Hub fails it, `datasets` takes the newest copy in its cache, of whatever revision."""
    loaded = Path(table.cache_files[0]["filename"]).parent.name if table.cache_files else None
    if is_commit(dataset.revision) and is_commit(loaded) and loaded != dataset.revision:
        raise Outage(
            f"The Hub did not deliver commit {dataset.revision} of the data set {dataset.name}, and the "
            f"cache has it at another commit, {loaded}. Check that the Hub answers and still has that commit."
        )


def hides_outage(error: Exception) -> bool:
    """`datasets` reports a Hub that does not answer as a missing file, but that is worth another try."""
    return "LocalEntryNotFoundError" in str(error)


def load_rows(dataset: RowSource, wanted: Collection[str] = ()) -> Rows:
    if dataset.path is not None:
        path = Path(dataset.path)
        return _TaskFolders(path) if path.is_dir() else read_file(path, wanted)
    try:
        table = download_table(
            dataset.name, dataset.config, split=dataset.split or "train", revision=dataset.revision
        )
    except (FileNotFoundError, ValueError) as error:
        if hides_outage(error):
            raise ConnectionError(f"The Hub did not deliver the data set {dataset.name}.") from error
        raise RunFailure(
            "DatasetNotFound",
            f"spec.dataset: {dataset.name} cannot be loaded: {error} Check name, config, split and revision; "
            "private or gated data needs spec.hub.readSecretName.",
        ) from None
    _require_commit(table, dataset)
    return _ArrowRows(str(dataset.name), table, wanted)
