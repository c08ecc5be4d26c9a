"""Calls the tools of a task set, and tells a server that the model has broken from one that is down."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urljoin

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

logger = logging.getLogger(__name__)

_INVALID_PARAMS = -32602
_LOOK_SECONDS = 2


class ServersConfig(vf.HarnessConfig):  # type: ignore[misc]
    shared_servers: list[str]
    """These serve all episodes of the worker."""
    remote_servers: list[str]
    block_seconds: float


class ToolServers:
    """These are the servers of one agent's run."""

    def __init__(self, urls: dict[str, str], config: ServersConfig) -> None:
        self._urls, self._config = urls, config
        self.descriptions: list[dict[str, Any]] = []
        self._dispatch: dict[str, tuple[str, str]] = {}
        self._connections: dict[str, Any] = {}

    def __contains__(self, tool: str) -> bool:
        return tool in self._dispatch

    async def connect(self, stack: AsyncExitStack, taken: set[str]) -> None:
        """`taken` are the names of the harness's own tools."""
        for server, url in self._urls.items():
            config = {"mcpServers": {server: {"url": url, "timeout": self._config.tool_timeout}}}
            async with self._using(server):
                found = await connect_mcp(config, stack, {*taken, *self._dispatch})
            descriptions, dispatch, connections = found
            self.descriptions += descriptions
            self._dispatch |= dispatch
            self._connections |= connections

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        async with self._using(self._dispatch[tool][0]):
            try:
                return await call_mcp(self._connections, self._dispatch, tool, arguments)
            except Exception as error:
                if getattr(error, "code", None) == _INVALID_PARAMS:
                    return f"error: {error}"
                raise

    @asynccontextmanager
    async def _using(self, server: str) -> AsyncIterator[None]:
        """A remote server that fails is an outage. One of our own fails by what it was sent."""
        is_remote = server in self._config.remote_servers
        is_shared = server in self._config.shared_servers and not is_remote
        watching = asyncio.create_task(self._watch(server)) if is_shared else None
        try:
            yield
        except Exception as error:
            if is_shared:
                await self._require_answer(server)
            kind = ConnectionError if is_remote else RuntimeError
            raise kind(f"the tool server {server!r} failed with {error!r}") from None
        finally:
            if watching:
                watching.cancel()

    async def _watch(self, server: str) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            await self._require_answer(server)

    async def _require_answer(self, server: str) -> None:
        """Ends the worker if a shared server has ended or hangs, or all episodes would fail for one's sake.

        The next worker starts a new server, and the trainer finds out whose call it was.
        """
        timeout = aiohttp.ClientTimeout(self._config.block_seconds)
        try:
            async with aiohttp.request("GET", urljoin(self._urls[server], "/"), timeout=timeout):
                pass
        except (aiohttp.ClientError, TimeoutError):
            logger.error("The shared tool server %r does not answer.", server)
            os._exit(1)
