"""A server made with MCP's own SDK, behind a gate that can ask for a token or be away."""

import asyncio
import contextlib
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
    wiped: int = 0


def _app(gate):
    server = MCPServer("library", log_level="CRITICAL")

    @server.tool()
    async def look_up(word: str) -> str:
        """Finds a word."""
        if word == "slow":
            await asyncio.sleep(2)
        if word == "lost":
            raise ToolError("no such word")
        return f"{word} means 42"

    @server.tool()
    def draw() -> Image:
        """Draws."""
        return Image(data=b"x", format="png")

    @server.tool(annotations=ToolAnnotations(destructive_hint=True))
    def wipe() -> str:
        """Deletes all."""
        gate.wiped += 1
        return "Gone."

    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        given = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        status = gate.status or (401 if gate.token and given != f"Bearer {gate.token}" else None)
        await (Response(status_code=status) if status and scope["type"] == "http" else inner)(
            scope, receive, send
        )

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
