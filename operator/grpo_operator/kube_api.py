"""Plain JSON requests to the API server, over the official client's credentials and connections."""

import asyncio
import json
import os
import random
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
import yaml
from kubernetes.aio import client, config

from grpo_api.base import Json

_TIMEOUT = aiohttp.ClientTimeout(total=30)
_THROTTLED, _THROTTLED_TRIES, _LONGEST_PAUSE_SECONDS = 429, 4, 5
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class ApiError(Exception):
    def __init__(self, status: int, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.status, self.retry_after_seconds = status, int(retry_after) if retry_after.isdecimal() else 1


REQUEST_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


class KubeApi:
    def __init__(self, api_client: Any) -> None:
        self._client = api_client

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, str] | None = None,
        body: Any = None,
        content_type: str = "application/json",
        accept: str = "application/json, */*",
        timeout: aiohttp.ClientTimeout = _TIMEOUT,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        request = await self._client.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Content-Type": content_type, "Accept": accept},
            body=body,
            auth_settings=["BearerToken"],
        )
        async with (await self._client.call_api(*request, _request_timeout=timeout)).response as response:
            if not response.ok:
                text = await response.text()
                is_status = response.content_type == "application/json"
                message = json.loads(text).get("message", text) if is_status else text
                raise ApiError(response.status, message, response.headers.get("Retry-After", ""))
            yield response

    async def call(self, method: str, path: str, **options: Any) -> Json:
        """A server that sheds load has not acted on the request, so that is sent again when it says."""
        for _ in range(_THROTTLED_TRIES - 1):
            try:
                return await self._once(method, path, **options)
            except ApiError as error:
                if error.status != _THROTTLED:
                    raise
                # Those that were refused together must not come back together.
                await asyncio.sleep(min(error.retry_after_seconds, _LONGEST_PAUSE_SECONDS) + random.random())
        return await self._once(method, path, **options)

    async def _once(self, method: str, path: str, **options: Any) -> Json:
        async with self.open(method, path, **options) as response:
            reply: Json = await response.json()
            return reply

    async def get(self, path: str, **options: Any) -> Json | None:
        try:
            return await self.call("GET", path, **options)
        except ApiError as error:
            if error.status == 404:
                return None
            raise


def _is_in_pod(context: str | None) -> bool:
    return context is None and "KUBECONFIG" not in os.environ and _NAMESPACE_FILE.exists()


@asynccontextmanager
async def connect(context: str | None = None) -> AsyncIterator[KubeApi]:
    """As the pod's service account, or outside a pod with the kubeconfig."""
    configuration = client.Configuration()
    if _is_in_pod(context):
        config.load_incluster_config(client_configuration=configuration)
    else:
        try:
            await config.load_kube_config(context=context, client_configuration=configuration)
        except (TypeError, yaml.YAMLError):  # how the client meets a file that is empty or broken
            raise config.ConfigException("the kubeconfig is empty, or is not valid YAML.") from None
    async with client.ApiClient(configuration) as api_client:
        yield KubeApi(api_client)


def default_namespace(context: str | None) -> str:
    """The one that kubectl would use."""
    if _is_in_pod(context):
        return _NAMESPACE_FILE.read_text().strip()
    contexts, current = config.list_kube_config_contexts()
    chosen = next((candidate for candidate in contexts if candidate["name"] == context), current)
    return str(chosen["context"].get("namespace", "default"))
