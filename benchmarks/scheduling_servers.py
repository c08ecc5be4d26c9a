"""The servers of benchmarks/scheduling.py: real gates, each before a stand-in for vLLM with a GPU's pace."""

import asyncio
import itertools
import math
import time
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from scheduling_pace import LOADING_SECONDS, PROMPT_TOKENS, Gpu, length_of

from grpo_api.open_files import raise_open_file_limit
from grpo_trainer.sampling.server.gate import Gate
from grpo_trainer.sampling.server.keeper import Keeper
from grpo_trainer.sampling.server.pulled import PulledWeights
from grpo_trainer.sampling.server.vllm_client import VllmClient
from grpo_trainer.sampling.wire import listen, session_with

LOOPBACK, TOKEN = "127.0.0.1", "simulation"
TOKENS_AN_ID = 16
# An id says how many follow it, so any server can continue a completion. Prompts have lower ids.
_LAST_ID = 40_000


@dataclass(frozen=True)
class Scale:
    speed: float
    """Simulated seconds in a real one."""
    copies: int
    """Completions that one request stands for. The others have lengths of their own, and load its server."""


@dataclass(frozen=True, eq=False)
class _Unsent:
    """One of those others."""

    length: int


def ids_of(seed: int) -> int:
    return max(round(length_of(seed) / TOKENS_AN_ID), 1)


class PacedVllm:
    def __init__(self, scale: Scale) -> None:
        self._scale, self._gpu = scale, Gpu[asyncio.Future[int] | _Unsent]()
        self._interrupted: list[tuple[_Unsent, float]] = []
        self._version, self._cached = "default", set[tuple[int, ...]]()
        self._worked_at = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    async def start(self) -> int:
        app = web.Application()
        app.add_routes([web.post("/v1/completions", self._complete), web.route("*", "/{name}", self._other)])
        await (runner := web.AppRunner(app, access_log=None)).setup()
        await web.TCPSite(runner, LOOPBACK, 0, backlog=4096).start()
        return int(runner.addresses[0][1])

    def _catch_up(self) -> None:
        before, self._worked_at = self._worked_at, time.monotonic()
        for ended in self._gpu.work((self._worked_at - before) * self._scale.speed):
            if isinstance(ended, asyncio.Future):
                ended.set_result(0)
        if self._timer:
            self._timer.cancel()
        if (seconds := self._gpu.seconds_to_next_end() / self._scale.speed) < math.inf:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._catch_up)

    async def _complete(self, request: web.Request) -> web.Response:
        body = await request.json()
        ids = body["prompt"]
        if "prompt_logprobs" in body:
            scored = [{token: {"logprob": -1.0}} for token in ids[1:]]
            return web.json_response({"choices": [{"prompt_logprobs": [None, *scored]}]})
        prompt = tuple(itertools.takewhile(lambda token: token < _LAST_ID, ids))
        made = (len(ids) - len(prompt)) * TOKENS_AN_ID
        wanted = ids[-1] - _LAST_ID if made else ids_of(body["seed"])
        # What an interrupted completion has made is read again, under the new weights.
        uncached = made + (0 if prompt in self._cached else PROMPT_TOKENS)
        self._cached.add(prompt)
        self._catch_up()
        self._gpu.add(ended := asyncio.Future[int](), PROMPT_TOKENS + made, wanted * TOKENS_AN_ID, uncached)
        for number in range(1, 1 if made else self._scale.copies):
            length = length_of(body["seed"] + (number << 64))
            self._gpu.add(_Unsent(length), PROMPT_TOKENS, length, 0)
        self._catch_up()
        lacking = await ended
        new = list(range(_LAST_ID + wanted - 1, _LAST_ID + lacking - 1, -1))
        choice = {"token_ids": new, "logprobs": {"token_logprobs": [-1.0] * len(new)}}
        return web.json_response({"choices": [choice | {"finish_reason": "abort" if lacking else "stop"}]})

    def _abort(self) -> None:
        for key, lacking in self._gpu.abort():
            if isinstance(key, _Unsent):
                self._interrupted.append((key, lacking))
            else:
                key.set_result(max(round(lacking / TOKENS_AN_ID), 1))

    async def _load(self) -> None:
        self._abort()  # the gate does not if it has no request
        self._cached.clear()
        await asyncio.sleep(LOADING_SECONDS / self._scale.speed)
        self._catch_up()
        while self._interrupted:
            unsent, lacking = self._interrupted.pop()
            made = unsent.length - math.ceil(lacking)
            self._gpu.add(unsent, PROMPT_TOKENS + made, unsent.length - made, made)
        self._catch_up()

    async def _other(self, request: web.Request) -> web.Response:
        name, body = request.match_info["name"], await request.json() if request.can_read_body else {}
        self._catch_up()
        if name == "metrics":
            return web.Response(text=f"vllm:generation_tokens_total {self._gpu.tokens}")
        if name == "pause":
            self._abort()
        if name == "collective_rpc" and "kwargs" in body:
            await self._load()
        self._version = body.get("new_version", self._version)
        return web.json_response({"success": True, "weight_version": self._version})


async def _serve_one(folder: Path, url: str, scale: Scale) -> None:
    folder.mkdir()
    session, vllm = session_with(TOKEN), VllmClient(await PacedVllm(scale).start())
    gate = Gate(vllm)
    _, own_url = await listen(gate.routes(), TOKEN, LOOPBACK)
    keeper = Keeper(vllm, gate, PulledWeights(folder, url, session), own_url)
    await asyncio.gather(keeper.keep_current(), keeper.keep_reporting(session, url))


def serve(count: int, folder: Path, url: str, scale: Scale) -> None:
    """Goes on until the process is ended."""

    async def serve_all() -> None:
        await asyncio.gather(*(_serve_one(folder / f"server-{n}", url, scale) for n in range(count)))

    raise_open_file_limit()
    asyncio.run(serve_all())
