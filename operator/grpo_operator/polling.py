"""Asks pods: rank 0 for its progress document, and routers for their orders."""

import logging
from typing import Any

import aiohttp
from pydantic import ValidationError
from yarl import URL

from grpo_api import formats
from grpo_api.reports import MAX_PROGRESS_BYTES, PROGRESS_PATH, ProgressReport
from grpo_operator.resources import trainer
from grpo_operator.views import Pod

logger = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3)


def address(pod: Pod, container: str, port_name: str, path: str) -> URL | None:
    """None unless the container runs."""
    host, port = pod.ip, pod.ports.get(port_name)
    if not (port and host and pod.container(container).is_running):
        return None
    return URL.build(scheme="http", host=host, port=port, path=path)


async def fetch(
    session: aiohttp.ClientSession, method: str, url: URL, most_bytes: int, **options: Any
) -> bytes:
    body = bytearray()
    async with session.request(
        method, url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False, **options
    ) as response:
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > most_bytes:
                raise aiohttp.ClientPayloadError(f"the answer has over {most_bytes} bytes")
    return bytes(body)


async def fetch_report(session: aiohttp.ClientSession, pod: Pod) -> ProgressReport | None:
    """None when there is no valid answer. The pod runs users' code, so its answer is not trusted.

    Raises NewerFormat if the pod's image is too new for this operator.
    """
    if (url := address(pod, trainer.CONTAINER, trainer.PROGRESS_PORT_NAME, PROGRESS_PATH)) is None:
        return None
    try:
        body = await fetch(session, "GET", url, MAX_PROGRESS_BYTES)
        formats.PROGRESS.check(body, f"Pod {pod.name}")
        return ProgressReport.model_validate_json(body)
    except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
        logger.debug("No progress from %s: %s", pod.name, error)
        return None
