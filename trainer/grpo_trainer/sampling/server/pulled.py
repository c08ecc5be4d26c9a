"""A pool server's supply of weights, which it pulls from rank 0."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from grpo_trainer.sampling.server.keeper import WeightsUnavailable
from grpo_trainer.sampling.wire import HTTP_ERRORS, RELEASES_PATH, SHORT_WAIT, Release
from grpo_trainer.transfer.mirror import Mirror, TransferError


class PulledWeights:
    """vLLM goes on sampling during a pull, since it reads the folder only when it is told to."""

    _release: Release

    def __init__(self, folder: Path, url: str, session: aiohttp.ClientSession) -> None:
        self.folder, self._url, self._session = folder, url + RELEASES_PATH, session
        self._mirror = Mirror(folder, url, session)

    async def has_news(self, version: int | None, seconds: float) -> bool:
        try:
            async with self._session.get(
                self._url, params={"have": str(version)}, timeout=SHORT_WAIT, raise_for_status=True
            ) as response:
                newest = await response.json()
        except HTTP_ERRORS:  # the trainer is still loading, or has ended and the pool will follow
            await asyncio.sleep(seconds)
            return False
        return newest is not None and (version is None or newest > version)

    async def fetch(self) -> Release:
        try:
            url = f"{self._url}/{await self._mirror.pull()}"
            async with self._session.get(url, timeout=SHORT_WAIT, raise_for_status=True) as response:
                self._release = Release.model_validate_json(await response.read())
        except (TransferError, *HTTP_ERRORS) as error:
            raise WeightsUnavailable(f"its pull has failed: {str(error).rstrip('.')}") from None
        return self._release

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[Release]:
        yield self._release
