"""A stand-in for vLLM's server, with the routes that a gate uses.

Its model is a counter: each token is the one before plus 1, so a continued answer shows any gap or repeat.
A token's log-probability is minus the number of times that weights have been loaded. A prompt's tokens all
score -1. As a program it takes vLLM's `--port=N`, and `--wrong` or `--hold` for a fault.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

from aiohttp import web

REFUSED_SEED = 1001
VOCABULARY = 200


class StandIn:
    def __init__(self, token_seconds=0):
        self.token_seconds, self.load_seconds, self.port = token_seconds, 0, 0
        self.bodies, self.loads, self.tokens = [], [], 0
        self.hold_after = None
        """A completion makes no more tokens than this in one request, until it is aborted."""
        self.failures = 0
        """The next so many completions get an error."""
        self.is_wrong, self.prompt_logprob = False, -1.0
        self._running, self._runner = [], None
        self.forget()

    def forget(self):
        """Becomes a vLLM that has just started."""
        self.label, self.folder = "default", None

    @property
    def running(self):
        return len(self._running)

    async def start(self):
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self._complete), web.route("*", "/{name}", self._other)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()
        self.forget()

    async def _other(self, request):
        name, body = request.match_info["name"], await request.json() if request.can_read_body else {}
        if name == "metrics":
            return web.Response(text=f"vllm:generation_tokens_total {self.tokens}")
        if name == "pause":
            for aborted in self._running:
                aborted.set()
        if name == "collective_rpc" and "kwargs" in body:
            assert not self._running, "weights were changed under a request"
            self.folder = Path(body["kwargs"]["weights_path"])
            self.loads.append(body["method"])
            await asyncio.sleep(self.load_seconds)
        self.label = body.get("new_version", self.label)
        return web.json_response({"success": True, "weight_version": self.label})

    async def _complete(self, request):
        body = await request.json()
        prompt = body["prompt"]
        if "prompt_logprobs" in body:
            scored = [
                {token: {"logprob": -6.0 if self.is_wrong else self.prompt_logprob}} for token in prompt[1:]
            ]
            return web.json_response({"choices": [{"prompt_logprobs": [None, *scored]}]})
        self.bodies.append(body)
        if body["seed"] == REFUSED_SEED:
            raise web.HTTPBadRequest(text="no such parameter")
        if self.failures:
            self.failures -= 1
            raise web.HTTPInternalServerError(text="the engine has died")
        ids, aborted, hold_after = [], asyncio.Event(), self.hold_after
        self._running.append(aborted)
        try:
            while len(ids) < body["max_tokens"] and not aborted.is_set():
                if len(ids) == hold_after:
                    await aborted.wait()
                    break
                ids.append(((ids or prompt)[-1] + 1) % VOCABULARY)
                self.tokens += 1
                await asyncio.sleep(self.token_seconds)
        finally:
            self._running.remove(aborted)
        reason = "length" if len(ids) == body["max_tokens"] else "abort"
        logprobs = {"token_logprobs": [-len(self.loads)] * len(ids), "top_logprobs": [{"a": -1.0}] * len(ids)}
        return web.json_response(
            {"choices": [{"token_ids": ids, "logprobs": logprobs, "finish_reason": reason}]}
        )


async def _main():
    server = StandIn()
    server.port = int(next(each for each in sys.argv if each.startswith("--port=")).removeprefix("--port="))
    server.is_wrong = "--wrong" in sys.argv
    server.hold_after = 3 if "--hold" in sys.argv else None
    await server.start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(_main())
