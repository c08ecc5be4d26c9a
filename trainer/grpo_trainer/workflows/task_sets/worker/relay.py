"""The address that the library takes for the model's. Each call goes on to the trainer, as its trace's."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web
from verifiers.v1.clients.client import SESSION_ID_HEADER

from grpo_trainer.workflows.task_sets.protocol import Complete
from grpo_trainer.workflows.task_sets.worker.link import Playing
from grpo_trainer.workflows.task_sets.worker.settings import UNNAMED_PATH

_MAX_REQUEST_BYTES = 2**26


def _refusal(message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=400)


class Relay:
    """One address serves all episodes, since the library keeps a client for each that it has ever seen."""

    def __init__(self) -> None:
        self.traces: dict[str, tuple[Playing, Any]] = {}
        """By their random ids, which serve as keys."""

    async def _handle(self, request: web.Request) -> web.Response:
        if request.path.startswith(UNNAMED_PATH):
            return _refusal("This judge has no base_url, and its hosted default is off. Give it one.")
        if (request.method, request.path) != ("POST", "/v1/chat/completions"):
            return _refusal("The model in training serves only chat completions.")
        if (known := self.traces.get(request.headers.get(SESSION_ID_HEADER, ""))) is None:
            return _refusal("This call belongs to no episode.")
        playing, trace = known
        status, content_type, text = await playing.ask(
            Complete(trace.id, trace.agent.name, await request.read())
        )
        return web.Response(status=status, content_type=content_type, text=text)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=8192).start()
        try:
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        finally:
            await runner.cleanup()
