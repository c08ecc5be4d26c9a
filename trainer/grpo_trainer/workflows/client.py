"""The HTTP client behind `task.client`. It reaches the endpoint with no socket, and so needs no open file."""

import asyncio
import functools
import importlib
import ssl
from typing import Any

import openai

from grpo_trainer.workflows.endpoint import Endpoint

# Releases of openai differ in the package that they take their HTTP client from.
_client_class = next(
    each for each in openai.DefaultAsyncHttpxClient.__mro__ if each.__name__ == "AsyncClient"
)
_httpx = importlib.import_module(_client_class.__module__.partition(".")[0])


@functools.cache
def _tls_context() -> ssl.SSLContext:
    """All episodes share it, since loading certificates would take most of a short one."""
    return ssl.create_default_context()


def http_client(endpoint: Endpoint) -> Any:
    """Makes the client of one episode. It uses no proxy, which would see the key."""

    async def send(request: Any) -> Any:
        authorization, body = request.headers.get("Authorization", ""), await request.aread()
        future = endpoint.submit(request.method, request.url.path, authorization, body)
        try:
            async with asyncio.timeout(request.extensions.get("timeout", {}).get("read")):
                response = await asyncio.wrap_future(future)
        except TimeoutError:
            raise _httpx.ReadTimeout("The model did not reply in time.", request=request) from None
        headers = {"Content-Type": f"{response.content_type}; charset=utf-8"}
        return _httpx.Response(response.status, headers=headers, content=response.text.encode())

    mounts = {endpoint.base_url.removesuffix("/v1"): _httpx.MockTransport(send)}
    return openai.DefaultAsyncHttpxClient(mounts=mounts, trust_env=False, verify=_tls_context())
