"""Keeps the learner's copy of one file on disk, with the patches that led to it."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from grpo_api.contract import PATCH_SHARE
from grpo_trainer.transfer import patches
from grpo_trainer.transfer.layout import Part
from grpo_trainer.transfer.protocol import MOST_PATCHES, new_checksum

_THREADS = 8
_PIECES_AT_ONCE = 4 * _THREADS


@dataclass(frozen=True)
class Patch:
    file: Path
    size: int
    before: str
    after: str


@dataclass(frozen=True)
class Baseline:
    """A file as of one version. The next version overwrites its bytes."""

    file: Path
    size: int
    checksum: str
    patches: tuple[Patch, ...] = ()
    """The oldest comes first, and the last leads to `checksum`."""

    def patch_since(self, checksum: str) -> Patch | None:
        return next((patch for patch in reversed(self.patches) if patch.before == checksum), None)

    def bytes_since(self, checksum: str | None) -> int:
        """Returns what a mirror pulls whose copy is the one before this, or which has none."""
        if checksum == self.checksum:
            return 0
        return self.patches[-1].size if self.patches else self.size


def create(file: Path, parts: Iterable[Part]) -> Baseline:
    checksum = new_checksum()
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("wb") as stream:
        for part in parts:
            checksum.update(part.data)
            stream.write(part.data)
        return Baseline(file, stream.tell(), checksum.hexdigest())


def _pieces(parts: Iterable[Part]) -> Iterator[tuple[int, Part]]:
    offset = 0
    for part in parts:
        for start in range(0, len(part.data), patches.PIECE_BYTES):
            yield offset + start, Part(part.data[start : start + patches.PIECE_BYTES], part.width)
        offset += len(part.data)


def _overwrite(file: Path, offset: int, piece: Part, *, with_record: bool) -> bytes:
    with file.open("r+b") as stream:
        record = b""
        if with_record:
            old = os.pread(stream.fileno(), len(piece.data), offset)
            record = patches.encode(offset, old, piece.data, piece.width)
        if record or not with_record:
            stream.seek(offset)
            stream.write(piece.data)
        return record


def update(old: Baseline, parts: Iterable[Part], patch_file: Path) -> Baseline:
    """Overwrites the file with `parts`, which have the same layout, and keeps what changed in `patch_file`.

    The checksum is that of `parts` and not of the disk, so it also exposes a baseline that was damaged.
    """
    checksum, budget = new_checksum(), int(old.size * PATCH_SHARE)
    records: deque[Future[bytes]] = deque()
    # NumPy, zstd and the disk all work without the interpreter's lock.
    with ThreadPoolExecutor(_THREADS, "weights") as threads, patch_file.open("wb") as stream:
        for offset, piece in _pieces(parts):
            is_in_budget = stream.tell() <= budget
            records.append(threads.submit(_overwrite, old.file, offset, piece, with_record=is_in_budget))
            checksum.update(piece.data)
            if len(records) > _PIECES_AT_ONCE:
                stream.write(records.popleft().result())
        stream.writelines(record.result() for record in records)
        patch = Patch(patch_file, stream.tell(), old.checksum, checksum.hexdigest())
    if patch.after == patch.before:
        patch_file.unlink()
        return old
    kept = deque([*old.patches, patch])
    while len(kept) > MOST_PATCHES or sum(each.size for each in kept) > budget:
        kept.popleft().file.unlink()
    return Baseline(old.file, old.size, patch.after, tuple(kept))
