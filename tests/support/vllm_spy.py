"""Middleware for a real vLLM server: it logs each completion request, and can cause faults."""

import os

import psutil
from starlette.responses import JSONResponse

_reloads = 0


async def spy(request, call_next):
    global _reloads
    if request.url.path == "/v1/completions":
        if str(_reloads) == os.environ.get("FREEZE_AFTER_SYNC"):
            for engine in psutil.Process().children():  # the server itself goes on answering
                engine.suspend()
        print("spy: completion request", flush=True)
    if request.url.path == "/collective_rpc" and b"reload_weights" in await request.body():
        _reloads += 1
        if str(_reloads) == os.environ.get("LOSE_SYNC"):
            return JSONResponse({"results": [None]})
    return await call_next(request)
