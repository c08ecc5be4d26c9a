"""The objects below one URL. Every call waits through an outage, and large files move in parallel parts."""

import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.objects import errors
from grpo_trainer.storage.objects.access import Access

logger = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")
Version = Mapping[str, str]
"""What a conditional write names: S3's ETag, and GCS's generation."""

PART_BYTES = 16 * 2**20
_MOST_PARTS = 9000  # S3 allows 10,000
# A transfer holds at most the product of these two in parts, which is 384 MiB.
_FILES_AT_ONCE, _PARTS_AT_ONCE = 4, 6
_LONGEST_PAUSE_SECONDS = 10


def each(work: Callable[[T], U], items: Iterable[T], at_once: int = _FILES_AT_ONCE) -> list[U]:
    with ThreadPoolExecutor(at_once, "storage") as threads:
        return list(threads.map(work, items))


def below(folder: Path, name: str) -> Path:
    """The local place of a file whose name the store has given."""
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise RunFailure(
            "InvalidData", f"The store lists {name!r}, which leads out of its folder. Remove it."
        )
    return folder / name


def _version(found: Mapping[str, Any]) -> Version:
    return {key: found[key] for key in ("e_tag", "version") if found.get(key)}


class Bucket:
    def __init__(self, url: str, access: Access) -> None:
        self.url, self._access = url.rstrip("/"), access
        self._client = access.client(self.url)
        self.is_proven = False
        """Whether the credentials have written. A refusal after that may end with fresh ones."""

    def _call(self, request: Callable[[], T]) -> T:
        """Raises FileNotFoundError for a missing object, and Conflict for a failed condition."""
        since, pause = None, 0.5
        try:
            while True:
                try:
                    return self._try(request)
                except errors.StorageUnavailable as outage:
                    since, limit = since or time.monotonic(), self._access.wait_seconds
                    if limit is not None and time.monotonic() - since >= limit:
                        raise
                    if pause < 1:
                        logger.warning("%s Waiting for it.", outage)
                    self._access.on_wait(str(outage))
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        finally:
            if since:
                self._access.on_wait(None)

    def _try(self, request: Callable[[], T]) -> T:
        from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError

        try:
            return request()
        except (AlreadyExistsError, PreconditionError):
            raise errors.Conflict from None
        except (BaseError, FileNotFoundError) as error:
            if "(os error 2)" in str(error).partition("\n")[0] and not isinstance(error, BaseError):
                raise  # the file to upload has gone
            if errors.is_missing_object(error):
                raise FileNotFoundError(errors.summary(error)) from None
            if refusal := errors.refusal(error, self.url, self._access.who):
                raise (Outage(str(refusal)) if self.is_proven else refusal) from None
            raise errors.StorageUnavailable(f"{self.url} does not answer: {errors.summary(error)}.") from None

    def read(self, name: str) -> tuple[bytes, Version] | None:
        def get() -> tuple[bytes, Version]:
            found = self._client.get(name)
            version = _version(found.meta)
            return bytes(found.bytes()), version

        try:
            return self._call(get)
        except FileNotFoundError:
            return None

    def version(self, name: str) -> Version | None:
        try:
            return _version(self._call(partial(self._client.head, name)))
        except FileNotFoundError:
            return None

    def write(self, name: str, data: bytes, replaces: Version | None) -> Version:
        """Writes only over that version, or with None only where there is no object. Else raises Conflict."""
        mode = dict(replaces) if replaces else "create"
        try:
            return _version(self._call(partial(self._client.put, name, data, mode=mode)))
        except FileNotFoundError:
            raise errors.Conflict from None

    def sizes(self, prefix: str = "") -> dict[str, int]:
        """Lists the objects below a folder, by their names within that."""
        listed = self._call(lambda: self._client.list(prefix or None, chunk_size=1000).collect())
        return {found["path"].removeprefix(f"{prefix}/" if prefix else ""): found["size"] for found in listed}

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            try:
                self._call(partial(self._client.delete, name))
            except FileNotFoundError:  # GCS tells that it has gone already
                return

        each(delete_one, names, _FILES_AT_ONCE * _PARTS_AT_ONCE)

    def upload(self, name: str, file: Path) -> int:
        """For a name that nobody else writes, since an upload in parts has no condition. Returns the size."""
        size = file.stat().st_size
        part = max(PART_BYTES, size // _MOST_PARTS)
        put = partial(self._client.put, name, file, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)
        self._call(put)
        return size

    def download(self, name: str, size: int, file: Path, *, is_head_enough: bool = False) -> None:
        """The file appears whole. Of several processes that want it, one fetches it.

        If its head is enough, what follows the first part is a hole.
        """
        file.parent.mkdir(parents=True, exist_ok=True)
        draft = file.with_name(f".{file.name}.part")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT, 0o644)

        def get(start: int) -> None:
            end = min(start + PART_BYTES, size)
            data = memoryview(self._call(partial(self._client.get_range, name, start=start, end=end)))
            if len(data) != end - start:
                raise Outage(f"{self.url}/{name} has changed: it no longer has {size:,} bytes.")
            while data:
                data = data[os.pwrite(descriptor, data, end - len(data)) :]

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if file.exists():
                draft.unlink(missing_ok=True)
                return
            os.ftruncate(descriptor, size)
            each(get, range(0, min(size, 1) if is_head_enough else size, PART_BYTES), _PARTS_AT_ONCE)
            draft.rename(file)
        except FileNotFoundError:
            raise Outage(f"{self.url}/{name} has been removed.") from None
        finally:
            os.close(descriptor)
