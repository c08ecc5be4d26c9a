"""The only way into a vLLM server. It passes on completions, and says which weights made each."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from aiohttp import web

from grpo_trainer.sampling.server.vllm_client import VllmAway, VllmClient, VllmFault
from grpo_trainer.sampling.wire import COMPLETIONS_PATH, VERSION_HEADER

# A request that has waited this long for weights is sent back, since another server may have them.
_HOLD_SECONDS = 30
_ABORT_AGAIN_SECONDS = 0.25


class _SharedCheck:
    """Gives each caller the result of a check that began after its call. Callers may share one."""

    def __init__(self, check: Callable[[], Awaitable[bool]]) -> None:
        self._check, self._lock = check, asyncio.Lock()
        self._begun, self._latest = 0, (0, False)

    async def passes(self) -> bool:
        needed = self._begun + 1
        async with self._lock:
            if self._latest[0] < needed:
                self._begun += 1
                self._latest = self._begun, await self._check()
            return self._latest[1]


class Gate:
    """vLLM's weights change only while the gate is closed and empty, so one answer has one version."""

    def __init__(self, vllm: VllmClient) -> None:
        self._vllm, self._opened = vllm, asyncio.Event()
        self.version: int | None = None
        self._is_open, self._is_refusing = False, True
        self.requests = 0
        """Those that vLLM has."""
        self._empty, self._busy_since, self._busy_seconds = asyncio.Event(), 0.0, 0.0
        self._empty.set()
        self._same_weights = _SharedCheck(lambda: vllm.holds(self.version))

    def routes(self) -> list[web.RouteDef]:
        return [web.post(COMPLETIONS_PATH, self._complete)]

    @property
    def busy_seconds(self) -> float:
        return self._busy_seconds + (time.monotonic() - self._busy_since if self.requests else 0)

    def open(self, version: int) -> None:
        self.version, self._is_open, self._is_refusing = version, True, False
        self._wake_held()

    def refuse(self) -> None:
        """Sends requests back until it is opened again."""
        self._is_open, self._is_refusing = False, True
        self._wake_held()

    def disown(self) -> None:
        """Also withholds the answers that are under way, since their weights are in doubt."""
        self.version = None
        self.refuse()

    async def close(self, *, interrupts: bool) -> None:
        """Holds new requests, and returns once vLLM has none."""
        self._is_open = False
        while self.requests:
            if interrupts:  # again and again, as a request may have been on its way to the engine
                await self._vllm.abort_all()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._empty.wait(), _ABORT_AGAIN_SECONDS)

    def _wake_held(self) -> None:
        self._opened.set()
        self._opened = asyncio.Event()

    async def _admit(self, oldest: int) -> int:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HOLD_SECONDS):
                while not self._is_refusing:
                    if self._is_open and self.version is not None and self.version >= oldest:
                        return self.version
                    await self._opened.wait()
        raise web.HTTPServiceUnavailable(text="The server does not have the weights.")

    async def _complete(self, request: web.Request) -> web.Response:
        oldest = request.headers.get(VERSION_HEADER, "")
        if not oldest.isdecimal():
            raise web.HTTPBadRequest(text=f"{VERSION_HEADER} must be a whole number.")
        body = await request.read()
        version = await self._admit(int(oldest))
        self._count(+1)
        try:
            status, answer = await self._vllm.send("POST", COMPLETIONS_PATH, body)
            # The kubelet restarts a sidecar by itself, and it comes back with the starting model.
            if status == HTTPStatus.OK and not (
                await self._same_weights.passes() and self.version == version
            ):
                raise web.HTTPServiceUnavailable(text="The server has lost its weights.")
        except (VllmAway, VllmFault) as error:
            raise web.HTTPBadGateway(text=str(error)) from None
        finally:
            self._count(-1)
        headers = {VERSION_HEADER: str(version)}
        return web.Response(status=status, body=answer, headers=headers, content_type="application/json")

    def _count(self, change: int) -> None:
        self._busy_seconds, self._busy_since = self.busy_seconds, time.monotonic()
        self.requests += change
        if self.requests:
            self._empty.clear()
        else:
            self._empty.set()
