"""Reading text files as editors, Windows and spreadsheets save them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from grpo_api.errors import InputError


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-8-sig"


def _first_undecodable_line(path: Path) -> int:
    with path.open(encoding="utf-8", errors="replace") as file:
        return next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Opens UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every kind of line end reads as "\\n"."""
    try:
        # Peeking leaves the bytes in place, so a pipe works too.
        with path.open("rb") as raw, io.TextIOWrapper(raw, encoding=_encoding(raw.peek(4))) as file:
            yield file
    except UnicodeError:
        line = f", line {_first_undecodable_line(path)}" if path.is_file() else ""
        raise InputError(f"{path}{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
