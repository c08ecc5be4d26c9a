"""HTTP requests to the vLLM server in this pod, over connections that are kept."""

import atexit
import contextlib
from typing import Any

import aiohttp

from grpo_api.base import Json
from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.runtime.event_loop import BackgroundLoop

# The server closes a connection that has been idle for 5 s.
_KEEP_ALIVE_SECONDS = 2
_METRICS_TIMEOUT = aiohttp.ClientTimeout(total=5)
_TOKEN_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
_STALE_CONNECTION = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError)


class SidecarClient:
    """Sends every request from one event loop, `loop`, which lasts as long as the process."""

    def __init__(self, port: int, timeout_seconds: int) -> None:
        self._url, self._timeout_seconds = f"http://127.0.0.1:{port}", timeout_seconds
        self.loop = BackgroundLoop()
        self._session = self.loop.wait(self._open_session())
        atexit.register(self._close)

    async def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=self._timeout_seconds),
        )

    def _close(self) -> None:
        with contextlib.suppress(TimeoutError):
            self.loop.start(self._session.close()).result(timeout=1)
        self.loop.close()

    def call(self, method: str, path: str, body: Json | None = None) -> Any:
        """Does what `send` does, for any thread but the loop's."""
        return self.loop.wait(self.send(method, path, body))

    async def send(self, method: str, path: str, body: Json | None = None) -> Any:
        """Gives the JSON of the answer. The request must be safe to repeat."""
        try:
            with contextlib.suppress(*_STALE_CONNECTION):
                return await self._send(self._session, method, path, body)
            # The other kept connections may be as stale, so the second try has one of its own.
            async with await self._open_session() as session:
                return await self._send(session, method, path, body)
        except TimeoutError:
            raise SidecarError(
                f"vLLM did not answer {path} in {self._timeout_seconds} s "
                "(spec.rollout.sidecar.timeoutSeconds)."
            ) from None
        except aiohttp.ClientError as error:
            raise SidecarError(f"vLLM did not answer {path}: {error}. See the log of the sidecar.") from None

    async def _send(self, session: aiohttp.ClientSession, method: str, path: str, body: Json | None) -> Any:
        async with session.request(method, self._url + path, json=body) as response:
            if response.ok:
                return await response.json(content_type=None)
            problem = f"vLLM answered {path} with {response.status}: {(await response.text())[:1000]}"
        raise RunFailure("InvalidSpec", problem) if response.status == 400 else SidecarError(problem)

    async def token_counters(self) -> list[str]:
        """Gives the lines of vLLM's metrics that count tokens, or none if it does not answer soon."""
        try:
            async with self._session.get(f"{self._url}/metrics", timeout=_METRICS_TIMEOUT) as response:
                lines = (await response.text()).splitlines()
        except (aiohttp.ClientError, TimeoutError):
            return []
        return [line for line in lines if line.startswith(_TOKEN_COUNTERS)]
