"""The rows of JSON Lines and of JSON, with errors that name the line."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_trainer.data.cells import parse_json
from grpo_trainer.data.limits import MAX_DOCUMENT_BYTES, lines_of


def json_lines(file: TextIO, path: Path) -> Iterator[tuple[int, Json]]:
    """Yields each row with its line number. Blank lines are passed over."""
    for number, line in enumerate(lines_of(file, path), 1):
        # Files joined with `cat` keep each part's byte-order mark.
        text = line.strip().lstrip("\ufeff")
        if not text:
            continue
        try:
            row = parse_json(text)
        except (ValueError, RecursionError) as error:
            cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{path}, line {number}: not valid JSON ({cause}). Write one JSON object on each line."
            ) from None
        if not isinstance(row, dict):
            raise InputError(
                f"{path}, line {number}: found a {type(row).__name__}. Write one JSON object a line."
            )
        yield number, row


def json_rows(file: TextIO, path: Path, *, is_document: bool) -> tuple[str, Iterable[tuple[int, Json]]]:
    """What the rows' numbers count, and the rows. `is_document` is what the file's name promises."""
    start = file.read(1024).lstrip()
    file.seek(0)
    if not (is_document or start.startswith(("[", "{\n"))):
        return "line", json_lines(file, path)
    if os.fstat(file.fileno()).st_size > MAX_DOCUMENT_BYTES:
        if not start.startswith(("[", "{\n")):
            return "line", json_lines(file, path)
        raise InputError(
            f"{path}: a JSON document is read whole, so it may have {MAX_DOCUMENT_BYTES // 2**30} GiB. Write "
            "it as JSON Lines or Parquet."
        )
    try:
        document = parse_json(file.read().rstrip() or "[]")
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines under another name
            file.seek(0)
            return "line", json_lines(file, path)
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Fix it there."
        ) from None
    except UnicodeDecodeError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Write one JSON object for each row.") from None
    if isinstance(document, dict):
        tables = [value for value in document.values() if isinstance(value, list)]
        is_wrapper = len(document) == len(tables) == 1
        document = tables[0] if is_wrapper else [document]
    if not isinstance(document, list) or not all(isinstance(row, dict) for row in document):
        raise InputError(f"{path}: not a list of objects. Write one JSON object for each row.")
    return "row", enumerate(document, 1)
