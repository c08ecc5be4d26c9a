"""How large a data file's parts may be. Each limit keeps a wrong file from filling memory or disk."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from grpo_api.errors import InputError

MAX_LINE_CHARACTERS = 2**29
"""The limit of a line, and of a cell. A row of a contest's tests can have 200 million."""
MAX_DOCUMENT_BYTES = 2**31
"""The limit of a JSON array, which is read whole."""
_MAX_GROWTH = 200
_ALWAYS_UNPACKED_BYTES = 256 * 2**20


def require_modest_growth(packed_bytes: int, unpacked_bytes: int, path: Path, fix: str) -> None:
    """Refuses a compressed file that unpacks to far more than its size, as a decompression bomb does."""
    if unpacked_bytes > max(_ALWAYS_UNPACKED_BYTES, _MAX_GROWTH * packed_bytes):
        raise InputError(
            f"{path}: it unpacks to more than {_ALWAYS_UNPACKED_BYTES // 2**20} MiB and more than "
            f"{_MAX_GROWTH} times its size, which is the limit. {fix}."
        )


def lines_of(file: TextIO, path: Path, limit: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
        if len(line) > limit:
            raise InputError(
                f"{path}, line {number}: it has more than {limit:,} characters, which is the limit. Put each "
                "row on a line of its own."
            )
        yield line
