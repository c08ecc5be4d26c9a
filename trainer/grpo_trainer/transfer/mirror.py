"""A server's side of a transfer: it keeps a folder equal to the learner's newest version."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Collection
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import aiohttp
from pydantic import ValidationError

from grpo_trainer.transfer import patches
from grpo_trainer.transfer.protocol import (
    CHECKSUM_HEADER,
    FILE_ROUTE,
    MANIFEST_ROUTE,
    MOST_PATCHES,
    PATCH_ROUTE,
    Manifest,
    file_checksum,
)

logger = logging.getLogger(__name__)
T = TypeVar("T")

# A large file may take any time, as long as it moves.
_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=60)
_BUFFER_BYTES = 2**20
_FILES_AT_ONCE = 4
_PAUSE_SECONDS = 0.1
_TRIES_FOR_A_VERSION = 2


class TransferError(Exception):
    """The folder is not proved to hold a whole version. Another pull may succeed."""


@dataclass(frozen=True)
class _Copy:
    """What is known of a file in the folder."""

    base: str
    """The checksum from which patches are needed. Some bytes may be of later versions."""
    checksum: str | None = None
    """Of the bytes on disk, unless they have been written to since they were last read."""
    stamp: tuple[int, int, int] | None = None


def _stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _start_empty(file: Path) -> None:
    # Truncating it would kill a process that has it mapped, and a draft beside it would need more room.
    file.unlink(missing_ok=True)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.touch()


def _append(file: Path, chunk: bytes) -> None:
    with file.open("ab") as stream:
        stream.write(chunk)


def _remove_others(folder: Path, names: Collection[str]) -> None:
    """vLLM would load a stray shard or adapter, and a link could lead a write out of the folder."""
    for parent, folders, files in os.walk(folder, topdown=False):
        for path in (Path(parent, name) for name in (*files, *folders)):
            if path.is_dir() and not path.is_symlink():
                with contextlib.suppress(OSError):  # it is not empty
                    path.rmdir()
            elif path.is_symlink() or not path.is_file() or path.relative_to(folder).as_posix() not in names:
                path.unlink()


async def _in_thread(function: Callable[..., T], *arguments: object) -> T:
    """When cancelled, it still waits for the thread, which would otherwise write during the next pull."""
    work = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(work)
    finally:
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])


class Mirror:
    """Owns `folder`, and removes all else from it. `session` carries the token of the source at `url`."""

    def __init__(self, folder: Path, url: str, session: aiohttp.ClientSession) -> None:
        self._folder, self._url, self._session = folder, url.rstrip("/"), session
        self._copies: dict[str, _Copy] = {}
        self._pulling = asyncio.Lock()
        self._slots = asyncio.Semaphore(_FILES_AT_ONCE)

    async def pull(self) -> int:
        """Brings the folder to the source's newest version, proves that by checksum, and returns the version.

        Files change in place, so nothing may load them during a pull, or after one that failed or was
        cancelled. It can always be called again.
        """
        async with self._pulling:
            try:
                return await self._pull()
            except* (aiohttp.ClientError, OSError, TransferError) as errors:
                cause = errors.exceptions[0]
                text = str(cause) or type(cause).__name__
                raise TransferError(f"The weights cannot be pulled from {self._url}: {text}") from cause

    async def _pull(self) -> int:
        tried: list[int] = []
        while True:
            manifest = await self._manifest()
            if any(copy.checksum != copy.base for copy in self._copies.values()):
                manifest = await self._settled(manifest)
            if not (wrong := await self._bring_all(manifest)):
                return manifest.version
            tried.append(manifest.version)
            if tried.count(manifest.version) == _TRIES_FOR_A_VERSION:
                raise TransferError(f"{wrong[0]} does not match its checksum in version {manifest.version}.")

    def _get(self, route: str, **query: str) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.get(
            self._url + route,
            params=query,
            timeout=_TIMEOUT,
            allow_redirects=False,
            raise_for_status=False,
            read_bufsize=_BUFFER_BYTES,
        )

    async def _manifest(self) -> Manifest:
        async with self._get(MANIFEST_ROUTE) as reply:
            await _check(reply)
            try:
                return Manifest.model_validate_json(await reply.read())
            except ValidationError as error:
                raise TransferError(f"its list of files is not valid: {error.errors()[0]['msg']}") from None

    async def _settled(self, first: Manifest) -> Manifest:
        """Waits for the version that is being written, if any, since a download may hold parts of it."""
        manifest = first
        while manifest.is_changing and manifest.version == first.version:
            await asyncio.sleep(_PAUSE_SECONDS)
            manifest = await self._manifest()
        return manifest

    async def _bring_all(self, manifest: Manifest) -> list[str]:
        """Returns the names of the files that still differ from the manifest."""
        unproved = await _in_thread(self._survey, manifest)
        async with asyncio.TaskGroup() as group:
            tasks = {
                name: group.create_task(self._bring(name, manifest.checksums[name])) for name in unproved
            }
        return [name for name, task in tasks.items() if not task.result()]

    def _survey(self, manifest: Manifest) -> list[str]:
        """Forgets the files that something else has touched, and returns those that may need work."""
        _remove_others(self._folder, manifest.checksums)
        for name, copy in list(self._copies.items()):
            file = self._folder / name
            if not file.is_file() or copy.stamp not in (None, _stamp(file)):
                del self._copies[name]
            elif copy.checksum == manifest.checksums[name]:
                self._copies[name] = replace(copy, base=copy.checksum)
        found = {name: copy.checksum for name, copy in self._copies.items()}
        return [name for name, checksum in manifest.checksums.items() if found.get(name) != checksum]

    async def _bring(self, name: str, wanted: str) -> bool:
        """Tries the file as it is, then with patches, then pulled whole. Returns whether it is as wanted."""
        async with self._slots:
            if name in self._copies or await _in_thread((self._folder / name).is_file):
                if name not in self._copies and await _in_thread(self._prove, name, wanted):
                    return True
                if await self._patch(name, wanted):
                    if await _in_thread(self._prove, name, wanted):
                        return True
                    logger.warning("%s does not match its checksum, so it is pulled whole", name)
            await self._download(name)
            return await _in_thread(self._prove, name, wanted)

    def _prove(self, name: str, wanted: str) -> bool:
        """Reads the file from the disk, and returns whether it has the wanted checksum."""
        file, known = self._folder / name, self._copies.get(name)
        stamp, checksum = _stamp(file), file_checksum(file)
        base = checksum if known is None or checksum == wanted else known.base
        self._copies[name] = _Copy(base, checksum, stamp)
        return checksum == wanted

    async def _patch(self, name: str, wanted: str) -> bool:
        """Applies the patches that lead to `wanted`, and returns whether the source had them all."""
        for _ in range(MOST_PATCHES):
            if (base := self._copies[name].base) == wanted:
                break
            async with self._get(PATCH_ROUTE, name=name, since=base) as reply:
                if reply.status == 404:
                    return False
                await _check(reply)
                self._copies[name] = _Copy(base)
                try:
                    await _apply(reply.content, self._folder / name)
                except patches.BadPatch as error:
                    logger.warning("A patch of %s is damaged, so the file is pulled whole: %s", name, error)
                    return False
                self._copies[name] = _Copy(reply.headers.get(CHECKSUM_HEADER, ""))
        return self._copies[name].base == wanted

    async def _download(self, name: str) -> None:
        file = self._folder / name
        async with self._get(FILE_ROUTE, name=name) as reply:
            await _check(reply)
            self._copies.pop(name, None)
            await _in_thread(_start_empty, file)
            async for chunk in reply.content.iter_any():
                await _in_thread(_append, file, chunk)
            self._copies[name] = _Copy(reply.headers.get(CHECKSUM_HEADER, ""))


async def _check(reply: aiohttp.ClientResponse) -> None:
    if reply.status != 200:
        text = (await reply.content.read(200)).decode(errors="replace")
        raise TransferError(f"it answers {reply.status} to {reply.url.path}. {text}".strip())


async def _apply(stream: aiohttp.StreamReader, file: Path) -> None:
    try:
        while first := await stream.read(1):
            header = patches.Header.parse(first + await stream.readexactly(patches.HEADER_BYTES - 1))
            await _in_thread(patches.apply, file, header, await stream.readexactly(header.body_bytes))
    except asyncio.IncompleteReadError:
        raise patches.BadPatch("it ends within a record") from None
