"""A server made with MCP's own SDK, behind a gate that can ask for a token or be away."""

import asyncio
import contextlib
import math
import socket
import threading
from dataclasses import dataclass

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations
from starlette.responses import Response

from support.router import wait_until


@dataclass
class Gate:
    url: str
    token: str | None = None
    status: int | None = None
    """What it answers with in the server's place."""
    times: float = math.inf
    """For how many requests it does so."""
    is_frozen: bool = False
    wiped: int = 0


def _app(gate):
    server = MCPServer("library", log_level="CRITICAL")

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def look_up(word: str) -> str:
        """Finds a word."""
        if word == "slow":
            await asyncio.sleep(2)
        if word == "lost":
            raise ToolError("no such word")
        return f"{word} means 42"

    @server.tool(annotations=ToolAnnotations(destructive_hint=False))
    def draw() -> Image:
        """Draws."""
        return Image(data=b"x", format="png")

    @server.tool()
    def wipe() -> str:
        """Deletes all."""
        gate.wiped += 1
        return "Gone."

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] != "http":
            return await inner(scope, receive, send)
        while gate.is_frozen:
            await asyncio.sleep(0.05)
        if gate.status and gate.times:
            gate.times -= 1
            return await Response(status_code=gate.status)(scope, receive, send)
        given = dict(scope["headers"]).get(b"authorization", b"").decode()
        is_refused = gate.token and given != f"Bearer {gate.token}"
        return await (Response(status_code=401) if is_refused else inner)(scope, receive, send)

    return app


@contextlib.contextmanager
def running_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gate = Gate(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
        server = uvicorn.Server(uvicorn.Config(_app(gate), log_level="critical", timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield gate
        finally:
            server.should_exit = True
            thread.join()
