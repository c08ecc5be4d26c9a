"""Encodes the values of a file that have changed, and writes them into another copy of it.

A patch is a series of records. Each covers one piece of the file, so positions are small however large the
file is, and neither side holds more than a few pieces. A record holds the new values and not differences, so
it can be applied twice, or to a copy that has some of them already.
"""

import os
import struct
import sys
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PIECE_BYTES = 4 * 2**20
_HEADER = struct.Struct("<QBII")
HEADER_BYTES = _HEADER.size
_GAP_BYTES = 4
_WIDTHS = (1, 2, 4, 8)


class BadPatch(Exception):
    """A record that no source wrote for this file."""


@dataclass(frozen=True)
class Header:
    """The start of a record."""

    offset: int
    """Of the piece in its file, in bytes."""
    width: int
    """The bytes of one value."""
    count: int
    body_bytes: int

    @property
    def plain_bytes(self) -> int:
        return self.count * (_GAP_BYTES + self.width)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        header = cls(*_HEADER.unpack(data))
        if header.width not in _WIDTHS or not 0 < header.count * header.width <= PIECE_BYTES:
            raise BadPatch(f"a record has {header.count} values of {header.width} bytes")
        if header.body_bytes > header.plain_bytes + PIECE_BYTES:
            raise BadPatch(f"a record of {header.count} values has {header.body_bytes} bytes")
        return header


def _planes(numbers: NDArray[np.generic]) -> bytes:
    """Returns every first byte, then every second, and so on. High bytes are alike, so they compress well."""
    return numbers.view(np.uint8).reshape(len(numbers), -1).T.tobytes()


def _numbers(planes: bytes, width: int) -> NDArray[np.unsignedinteger]:
    return np.stack(list(np.frombuffer(planes, np.uint8).reshape(width, -1)), 1).view(f"<u{width}").ravel()


def encode(offset: int, old: bytes, new: memoryview, width: int) -> bytes:
    """Returns the record that turns the piece `old` into `new`, which is empty if they are the same."""
    # As integers, since a NaN differs from itself and -0 equals 0.
    before, after = np.frombuffer(old, f"<u{width}"), np.frombuffer(new, f"<u{width}")
    positions = np.flatnonzero(before != after)
    if not len(positions):
        return b""
    gaps = np.diff(positions, prepend=0).astype(f"<u{_GAP_BYTES}")
    body = zstd.compress(_planes(gaps) + _planes(after[positions]), level=1)
    return _HEADER.pack(*astuple(Header(offset, width, len(positions), len(body)))) + body


def apply(file: Path, header: Header, body: bytes) -> None:
    """Writes a record's values into the file, whose size never changes."""
    try:
        plain = zstd.ZstdDecompressor().decompress(body, max_length=header.plain_bytes)
    except zstd.ZstdError as error:
        raise BadPatch(f"a record cannot be read: {error}") from None
    if len(plain) != header.plain_bytes:
        raise BadPatch("a record ends early")
    split = header.count * _GAP_BYTES
    positions = np.cumsum(_numbers(plain[:split], _GAP_BYTES), dtype=np.int64)
    span = (int(positions[-1]) + 1) * header.width
    with file.open("r+b") as stream:
        if span > PIECE_BYTES or header.offset + span > os.fstat(stream.fileno()).st_size:
            raise BadPatch("a record reaches beyond its piece or its file")
        piece = np.empty(span, np.uint8)
        stream.seek(header.offset)
        stream.readinto(piece.data)
        piece.view(f"<u{header.width}")[positions] = _numbers(plain[split:], header.width)
        stream.seek(header.offset)
        stream.write(piece.data)
