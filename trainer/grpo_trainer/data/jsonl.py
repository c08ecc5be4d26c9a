"""Reading JSON Lines, with errors that name the line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_api.errors import InputError
from grpo_api.text import open_text


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each row with its line number. Blank lines are passed over."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            # Files joined with `cat` keep each part's byte-order mark.
            text = line.strip().lstrip("\ufeff")
            if not text:
                continue
            try:
                row = json.loads(text, strict=False)
            except (ValueError, RecursionError) as error:
                cause = (
                    f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                )
                raise InputError(
                    f"{path}, line {number}: not valid JSON ({cause}). Write one JSON object on each line."
                ) from None
            if not isinstance(row, dict):
                raise InputError(
                    f"{path}, line {number}: found a {type(row).__name__}. Write one JSON object a line."
                )
            yield number, row
