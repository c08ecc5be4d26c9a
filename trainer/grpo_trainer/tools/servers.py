"""The tools of an MCP server. Each episode has a connection of its own, and so the server's own session."""

import asyncio
import functools
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import httpx2
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError
from mcp_types import CallToolResult

from grpo_api.base import Json
from grpo_api.errors import Outage
from grpo_api.redaction import redacted
from grpo_api.service_keys import KeyName
from grpo_api.tools import Tool
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.outage_wait import OutageWait
from grpo_trainer.runtime.playing_now import waiting
from grpo_trainer.tools.tool import Answer, LoadedTool, Workplace, timed_out

MAX_LISTED = 1024
_MAX_EVENT_BYTES = 16 * 2**20
_ANSWER_SECONDS, _CLOSE_SECONDS, _LONGEST_PAUSE_SECONDS = 30, 5, 8
_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
# Not those that the model's arguments can cause, such as 500 and 504. It would then escape its reward.
_AWAY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE)


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """All episodes share it, since loading certificates would take most of a short one."""
    return httpx2.create_ssl_context()


@dataclass
class _Connection:
    client: Client = field(init=False)
    status: int = 0
    """That of the last request, which the SDK's errors leave out."""

    async def note(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self.status = response.status_code


async def _bound_closing(request: httpx2.Request) -> None:
    """The SDK gives every other request a deadline."""
    if request.method == "DELETE":
        request.extensions["timeout"] = httpx2.Timeout(_CLOSE_SECONDS).as_dict()


def _may_destroy(hints: Any) -> bool:
    """In MCP, a tool that says nothing of itself may."""
    return not (hints and (hints.read_only_hint or hints.destructive_hint is False))


def _text(result: CallToolResult) -> str:
    def of_part(part: Any) -> str:
        text = getattr(getattr(part, "resource", part), "text", None)
        return f"[{part.type} left out]" if text is None else str(text)

    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(of_part, result.content))


@dataclass(frozen=True, eq=False)
class Server:
    settings: Tool
    place: str
    """Its entry's path in the manifest."""
    token: str = field(repr=False)
    context: GradingContext

    def _failure(self, error: BaseException, status: int) -> Exception:
        who = f"{self.place}: the MCP server at {self.settings.url}"
        if status in _REFUSED:
            fix = f"Put its token under {KeyName.MCP} in a Secret, and name that in {self.place}.secretName."
            return RunFailure("InvalidSpec", f"{who} refuses the run with status {status}. {fix}")
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            fix = "Give its Streamable HTTP address, which usually ends in /mcp."
            return RunFailure("InvalidSpec", f"{who} answers with status {status}. {fix}")
        cause = f"status {status}" if status >= 400 else repr(error.__cause__ or error)
        return Outage(redacted(f"{who} is down: {cause}."))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[_Connection]:
        connection, stack = _Connection(), AsyncExitStack()
        http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self.token}"} if self.token else {},
            timeout=httpx2.Timeout(_ANSWER_SECONDS, read=None),
            verify=_tls_context(),
            event_hooks={"request": [_bound_closing], "response": [connection.note]},
        )
        transport = streamable_http_client(
            self.settings.url or "",
            http_client=http,
            keep_open_on_network_error=True,
            max_sse_event_size=_MAX_EVENT_BYTES,
        )
        client = Client(transport, read_timeout_seconds=_ANSWER_SECONDS, validate_tool_results=False)
        try:
            await stack.enter_async_context(http)
            try:
                connection.client = await stack.enter_async_context(client)
            except Exception as error:
                raise self._failure(error, connection.status) from None
            yield connection
        finally:
            await stack.aclose()  # told of an exception, the SDK would wrap it in groups

    @asynccontextmanager
    async def _connected_patiently(self) -> AsyncIterator[_Connection]:
        """Waits out an outage. Giving up would leave only the episodes that call no tool to be trained on."""
        pause = self.context.retry_seconds
        async with AsyncExitStack() as stack:
            with OutageWait(self.context.on_wait, self.context.max_wait_seconds, Outage) as wait:
                while True:
                    try:
                        connection = await stack.enter_async_context(self._connected())
                        break
                    except (Outage, RunFailure) as error:  # it has listed its tools, so its address was right
                        wait.report(str(error))
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            yield connection

    async def _require_present(self, connection: _Connection, error: MCPError, patience: float) -> None:
        """Raises Outage unless the call itself was at fault, which shows in that the server still answers."""
        if (
            not isinstance(error, ConnectionClosedError | SessionNotFoundError)
            and connection.status not in _AWAY
        ):
            with suppress(MCPError, TimeoutError):
                async with asyncio.timeout(min(patience, _ANSWER_SECONDS)):
                    await connection.client.session.list_tools()
                return
        raise Outage(str(self._failure(error, connection.status))) from None

    async def _call(self, name: str, arguments: Json, workplace: Workplace) -> Answer:
        connection = await workplace.shared(self, self._connected_patiently)
        try:
            result = await connection.client.call_tool(name, arguments, workplace.timeout_seconds)
        except MCPError as error:
            with waiting():
                await self._require_present(connection, error, workplace.timeout_seconds)
            if isinstance(error, RequestTimeoutError):
                return timed_out(workplace)
            return Answer(redacted(f"Error: {error}"), "Failed")
        return Answer(redacted(_text(result)), "Failed") if result.is_error else Answer(_text(result))

    async def _listed(self) -> list[Any]:
        async with self._connected() as connection:
            try:
                page = await connection.client.list_tools()
                listed = list(page.tools)
                while page.tools and page.next_cursor and len(listed) <= MAX_LISTED:
                    page = await connection.client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
            except MCPError as error:
                raise self._failure(error, connection.status) from None
        return listed

    def load(self) -> list[LoadedTool]:
        """Asks for its tools, and sorts them so that every rank writes the same prompt."""
        listed, only = {each.name: each for each in asyncio.run(self._listed())}, self.settings.only
        if len(listed) > MAX_LISTED or not listed:
            count = f"more than {MAX_LISTED}" if listed else "no"
            raise RunFailure("InvalidSpec", f"{self.place}: the server has {count} tools. Name another.")
        if missing := [name for name in only or () if name not in listed]:
            raise RunFailure(
                "InvalidSpec",
                f"{self.place}.only: the server has no tool {missing[0]!r}. Choose from "
                f"{', '.join(sorted(listed)):.400}.",
            )
        return [
            LoadedTool(
                each.name,
                each.description or "",
                each.input_schema,
                functools.partial(self._call, each.name),
                label="mcp",
                may_destroy=_may_destroy(each.annotations),
            )
            for each in map(listed.__getitem__, dict.fromkeys(only or sorted(listed)))
        ]
