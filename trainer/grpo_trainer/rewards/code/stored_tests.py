"""Contest tests that are too large for a data set's rows, and lie in Parquet files or on the Hub.

When they are out of reach no row is at fault, so that is an error or an outage, and never a bad row.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RewardError
from grpo_trainer.hub.refusals import refusal_in
from grpo_trainer.rewards.code.problems import BadRowError

IOI_TESTS = "open-r1/ioi-test-cases"


def codeforces(folder: str, contest: int, problem: str) -> list[tuple[str, str]]:
    """The generated tests of a problem such as `1873/A`. Not every contest has any."""
    wanted = [file for file in _parquet_files(folder) if file.name == f"test_cases_{contest:04d}.parquet"]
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
        raise RewardError(f"testsPath {folder} holds no Parquet file. Download the tests into that folder.")
    return files


def _from_hub(year: Any) -> Any:
    fix = "download them and set testsPath, or put them in the column `test_cases`"
    try:
        import datasets
    except ImportError as error:
        raise RewardError(
            f"the tests of {IOI_TESTS} need the `trainer` extra. Install it, or {fix}."
        ) from error
    try:
        return datasets.load_dataset(IOI_TESTS, name=str(year), split="train").data.table
    # The library lets the errors of its HTTP client through, and they share no base class with its own.
    except Exception as error:
        if refusal := refusal_in(error):
            raise RewardError(refusal) from None
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, ValueError) and cause.startswith("BuilderConfig"):
            raise BadRowError(f"{IOI_TESTS} has no tests of the year {year}. Fix `year`, or {fix}") from error
        raise Outage(
            f"The Hub did not deliver the tests of {year} from {IOI_TESTS} ({cause}). "
            f"Try again later, or {fix}."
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
        raise RewardError(
            f"the stored tests cannot be read ({str(error).splitlines()[0]}). They need pyarrow, and the "
            f"columns {', '.join(dict.fromkeys([*allowed, *columns]))}."
        ) from error
