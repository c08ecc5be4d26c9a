"""HTTP requests to the vLLM server in this pod, over connections that are kept."""

import contextlib
import json
import math
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any

import aiohttp

from grpo_api.base import Json
from grpo_api.contract import ADAPTERS_FILE
from grpo_trainer.sampling.wire import COMPLETIONS_PATH, HTTP_ERRORS, SHORT_WAIT

# The server closes a connection that has been idle for 5 s.
_KEEP_ALIVE_SECONDS = 2
_TOKEN_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
_STALE_CONNECTION = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError)


class VllmAway(Exception):
    """vLLM has not started yet, or has ended."""


class VllmFault(Exception):
    """vLLM answers, but does not do as it is asked."""


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        headers={"Content-Type": "application/json"},
    )


class VllmClient:
    """It belongs to the event loop in which it is made. Its callers set the time-outs."""

    def __init__(self, port: int) -> None:
        self._url, self._session = f"http://127.0.0.1:{port}", _session()

    async def aclose(self) -> None:
        await self._session.close()

    async def send(self, method: str, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        """Gives the status and the body of the answer. The request must be safe to repeat."""

        async def send_with(session: aiohttp.ClientSession) -> tuple[int, bytes]:
            async with session.request(method, self._url + path, data=body) as response:
                return response.status, await response.read()

        try:
            with contextlib.suppress(*_STALE_CONNECTION):
                return await send_with(self._session)
            # The other kept connections may be as stale, so the second try has one of its own.
            async with _session() as session:
                return await send_with(session)
        except HTTP_ERRORS as error:
            raise VllmAway(f"vLLM did not answer {path}: {error}") from None

    async def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        status, answer = await self.send(method, path, None if body is None else json.dumps(body).encode())
        if status != HTTPStatus.OK:
            raise VllmFault(f"vLLM answered {path} with {status}: {answer[:500].decode(errors='replace')}")
        return json.loads(answer or "null")

    async def is_up(self) -> bool:
        with contextlib.suppress(*HTTP_ERRORS):
            async with self._session.get(f"{self._url}/health", timeout=SHORT_WAIT) as response:
                return response.ok
        return False

    async def holds(self, version: int | None) -> bool:
        """Whether it has been given that version since it started."""
        return bool((await self._call("GET", "/weight_info"))["weight_version"] == str(version))

    async def abort_all(self) -> None:
        """Has each request that the engine holds answered with the tokens that it has so far."""
        # /abort_requests would reach only one of the API's processes, and this reaches every engine.
        await self._call("POST", "/pause?mode=abort&clear_cache=false")
        await self._call("POST", "/resume")

    async def reload(self, folder: Path, version: int, *, is_for_cpu: bool) -> None:
        """No request may be under way."""
        await self._call("POST", "/resume")  # in case an abort was cut short
        method = "reload_weights_with_adapters" if (folder / ADAPTERS_FILE).exists() else "reload_weights"
        await self._call(
            "POST", "/collective_rpc", {"method": method, "kwargs": {"weights_path": str(folder)}}
        )
        if is_for_cpu:
            await self._call("POST", "/collective_rpc", {"method": "repack_for_cpu"})
        if not (await self._call("POST", "/reset_prefix_cache?reset_running_requests=true"))["success"]:
            raise VllmFault("vLLM kept its prefix cache, which the old weights computed")
        await self._call("POST", "/update_weight_version", {"new_version": str(version)})

    async def logprobs_of(self, ids: Sequence[int]) -> list[float]:
        """Scores each token but the first, at a temperature of 1."""
        body = {"prompt": list(ids), "max_tokens": 1, "temperature": 0, "prompt_logprobs": 0, "priority": -1}
        found = (await self._call("POST", COMPLETIONS_PATH, body))["choices"][0]["prompt_logprobs"]
        values = (each[str(token)]["logprob"] for token, each in zip(ids[1:], found[1:], strict=True))
        return [math.nan if value is None else value for value in values]

    async def count_tokens(self) -> float | None:
        """Gives the tokens that it has read and made, or None if it does not answer soon."""
        try:
            async with self._session.get(f"{self._url}/metrics", timeout=SHORT_WAIT) as response:
                lines = (await response.text()).splitlines()
        except HTTP_ERRORS:
            return None
        return sum(float(line.split()[-1]) for line in lines if line.startswith(_TOKEN_COUNTERS))
