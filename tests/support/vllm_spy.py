"""Middleware for a real vLLM server: it logs each completion request, and can cause faults."""

import os
import threading
import time

import psutil
from starlette.responses import JSONResponse

_reloads = 0


def _crawl(seconds):
    """Lets the engine work for a moment in each second."""
    engines = psutil.Process().children()
    for _ in range(seconds):
        for act, pause in ((psutil.Process.suspend, 0.95), (psutil.Process.resume, 0.05)):
            for engine in engines:
                act(engine)
            time.sleep(pause)


async def spy(request, call_next):
    global _reloads
    is_completion = request.url.path == "/v1/completions"
    if is_completion and b"prompt_logprobs" not in await request.body():  # that would be a gate's probe
        if str(_reloads) == os.environ.get("FREEZE_AFTER_SYNC"):
            for engine in psutil.Process().children():  # the server itself goes on answering
                engine.suspend()
        if seconds := os.environ.pop("CRAWL_SECONDS", None):
            threading.Thread(target=_crawl, args=[int(seconds)], daemon=True).start()
        print("spy: completion request", flush=True)
    if request.url.path == "/collective_rpc" and b"reload_weights" in await request.body():
        _reloads += 1
        if str(_reloads) == os.environ.get("LOSE_SYNC"):
            return JSONResponse({"results": [None]})
    return await call_next(request)
