"""Contest tests that are too large for a data set's rows, and lie in Parquet files or on the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_trainer.rewards.code.problems import BadRowError

IOI_TESTS = "open-r1/ioi-test-cases"


def codeforces(folder: str, problem: str) -> list[tuple[str, str]]:
    """The generated tests of a problem such as `1873/A`. Not every contest has any."""
    contest = problem.partition("/")[0]
    if not contest.isdecimal():
        raise BadRowError(f"column 'id' holds {problem!r}. With testsPath it must be like 1873/A")
    files = _parquet_files(folder)
    wanted = [file for file in files if file.name == f"test_cases_{int(contest):04d}.parquet"]
    rows = _select(wanted, ["input", "output"], problem_id=[problem]) if wanted else []
    return [(row["input"] or "", row["output"] or "") for row in rows]


def ioi(folder: str | None, year: Any, problem: str, names: Sequence[str]) -> dict[str, tuple[str, str]]:
    """The named tests of a problem: from the folder, where it has one for the year, or else from the Hub."""
    if folder:
        files = _parquet_files(folder)
        source = [file for file in files if file.parent.name == str(year)] or files
    else:
        source = _from_hub(year)
    rows = _select(source, ["test_name", "test_input", "test_output"], problem_id=[problem], test_name=names)
    return {row["test_name"]: (row["test_input"] or "", row["test_output"] or "") for row in rows}


def _parquet_files(folder: str) -> list[Path]:
    files = sorted(Path(folder).rglob("*.parquet"))
    if not files:
        raise BadRowError(f"testsPath {folder} holds no Parquet file. Download the tests into that folder")
    return files


def _from_hub(year: Any) -> Any:
    try:
        import datasets

        return datasets.load_dataset(IOI_TESTS, name=str(year), split="train").data.table
    except (ImportError, OSError, ValueError) as error:
        raise BadRowError(
            f"the tests of the year {year} could not be loaded from {IOI_TESTS} ({error}). "
            "Download them and set testsPath, or put them in the column `test_cases`"
        ) from error


def _select(source: Any, columns: list[str], **allowed: Sequence[str]) -> list[dict[str, Any]]:
    """Rows of Parquet files or of a table, read in small batches since one test may be many megabytes."""
    try:
        import pyarrow.dataset as arrow

        condition = arrow.scalar(True)
        for column, values in allowed.items():
            condition &= arrow.field(column).isin(list(values))
        batches = arrow.dataset(source).to_batches(columns=columns, filter=condition, batch_size=16)
        return [row for batch in batches for row in batch.to_pylist()]
    except (ImportError, OSError, ValueError, TypeError) as error:
        raise BadRowError(
            f"the stored tests cannot be read ({str(error).splitlines()[0]}). They need pyarrow, and the "
            f"columns {', '.join(dict.fromkeys([*allowed, *columns]))}"
        ) from error
