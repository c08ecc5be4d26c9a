"""Middleware for a real vLLM server: it logs each completion request, and can lose a sync."""

import os

from starlette.responses import JSONResponse

_reloads = 0


async def spy(request, call_next):
    global _reloads
    if request.url.path == "/v1/completions":
        print("spy: completion request", flush=True)
    if request.url.path == "/collective_rpc" and b"reload_weights" in await request.body():
        _reloads += 1
        if str(_reloads) == os.environ.get("LOSE_SYNC"):
            return JSONResponse({"results": [None]})
    return await call_next(request)
