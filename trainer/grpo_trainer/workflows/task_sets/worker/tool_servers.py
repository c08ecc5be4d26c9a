"""Calls the tools of a task set, and tells a server that the model has broken from one that is away."""

import asyncio
import logging
import os
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp

logger = logging.getLogger(__name__)

_INVALID_PARAMS = -32602


class ToolServerDied(Exception):
    """A server that had one episode to itself has ended in a call."""


async def _listens(url: str) -> bool:
    address = urlsplit(url)
    try:
        _, writer = await asyncio.open_connection(address.hostname, address.port)
    except OSError:
        return False
    writer.close()
    return True


class ToolServers:
    """These are the servers of one agent's run. The `shared` serve all episodes, and the `remote` anyone."""

    def __init__(self, urls: dict[str, str], *, shared: list[str], remote: list[str], seconds: float) -> None:
        self._urls, self._shared, self._remote, self._seconds = urls, shared, remote, seconds
        self.descriptions: list[dict[str, Any]] = []
        self._dispatch: dict[str, tuple[str, str]] = {}
        self._connections: dict[str, Any] = {}

    def __contains__(self, tool: str) -> bool:
        return tool in self._dispatch

    async def connect(self, stack: AsyncExitStack, taken: set[str]) -> None:
        """`taken` are the names of the harness's own tools."""
        for server, url in self._urls.items():
            config = {"mcpServers": {server: {"url": url, "timeout": self._seconds}}}
            try:
                descriptions, dispatch, connections = await connect_mcp(
                    config, stack, {*taken, *self._dispatch}
                )
            except Exception as error:
                await self._raise_if_gone(server, error)
                raise
            self.descriptions += descriptions
            self._dispatch |= dispatch
            self._connections |= connections

    async def call(self, tool: str, arguments: dict[str, Any]) -> Any:
        try:
            return await call_mcp(self._connections, self._dispatch, tool, arguments)
        except Exception as error:
            if getattr(error, "code", None) == _INVALID_PARAMS:
                return f"error: {error}"
            await self._raise_if_gone(self._dispatch[tool][0], error)
            # The cause may be a time-out, which is no outage: the call has kept the server busy.
            raise RuntimeError(f"the tool {tool} failed with {error!r}") from None

    async def _raise_if_gone(self, server: str, error: Exception) -> None:
        if server in self._remote:
            raise ConnectionError(f"the tool server {server!r} failed with {error!r}") from error
        if await _listens(self._urls[server]):
            return
        if server in self._shared:
            # A new worker starts a new server, and the trainer finds out whose call has ended this one.
            logger.error("The shared tool server %r has ended.", server)
            os._exit(1)
        raise ToolServerDied(f"the tool server {server!r} has ended") from None
