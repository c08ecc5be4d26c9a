"""Reading text files as editors, Windows and spreadsheets save them."""

import io
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from grpo_api.errors import InputError

logger = logging.getLogger(__name__)

_EXAMINED_BYTES = 16 * 2**20
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WINDOWS = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257")
_EAST_ASIAN = ("cp932", "cp949", "gb18030", "big5hkscs")
# One sentence in another script scores above this, and a few symbols that fit any code page below it.
_LEAST_CONFIDENCE = 0.07


def _encoding(data: IO[bytes], path: Path) -> str:
    import chardet  # it takes a tenth of a second, which commands that read no file can do without

    start = data.read(_EXAMINED_BYTES + 1)
    found = chardet.detect(
        start,
        max_bytes=_EXAMINED_BYTES,
        include_encodings=_UNICODE + _WINDOWS + _EAST_ASIAN,
        compat_names=False,
    )
    # A weak guess does no harm if it reads as Western Windows text does, as those for a few symbols do.
    if found["confidence"] < _LEAST_CONFIDENCE and (
        start.decode(found["encoding"] or "utf-8", "replace") != start.decode("cp1252", "replace")
    ):
        raise InputError(
            f"{path}: this is not UTF-8 text, and its encoding cannot be told for sure. Save it as UTF-8."
        )
    if found["encoding"] in _WINDOWS + _EAST_ASIAN:
        logger.warning("%s is read as %s. If that is wrong, save it as UTF-8.", path, found["encoding"])
    # chardet names no encoding for ASCII with control characters, and has not seen the end of a long file.
    return "utf-8" if found["encoding"] in (None, "ascii") else str(found["encoding"])


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            yield file
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}. Check the path.") from None


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file so that it can be read more than once. A pipe is copied to a scratch file for that."""
    with _opened(path) as file:
        if file.seekable():
            yield file
            return
        with tempfile.NamedTemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy.file


@contextmanager
def decoded(data: IO[bytes], path: Path) -> Iterator[TextIO]:
    """The text of a stream that can seek. Every kind of line end reads as "\\n". `path` is for errors."""
    encoding = _encoding(data, path)
    data.seek(0)
    file = io.TextIOWrapper(data, encoding=encoding)
    try:
        yield file
    except UnicodeDecodeError:
        file.seek(0)
        file.reconfigure(errors="replace")
        line = next((number for number, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise InputError(
            f"{path}, line {line}: this is not {encoding.removesuffix('-sig').upper()} text. "
            "Save the file as UTF-8."
        ) from None


def read_text(path: Path, max_bytes: int = -1) -> str:
    """The whole text. Raises OverflowError if the file has more than `max_bytes`."""
    with _opened(path) as file:
        data = file.read(max_bytes)
        if max_bytes >= 0 and file.read(1):
            raise OverflowError(f"{path} has more than {max_bytes} bytes")
    with decoded(io.BytesIO(data), path) as text:
        return text.read()
