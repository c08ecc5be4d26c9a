"""Fetches the progress document from rank 0."""

import logging

import aiohttp
from pydantic import ValidationError
from yarl import URL

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.reports import MAX_PROGRESS_BYTES, PROGRESS_PATH, ProgressReport
from grpo_operator import pod_state
from grpo_operator.resources import trainer

logger = logging.getLogger(__name__)

_TIMEOUT = aiohttp.ClientTimeout(total=3)


def _address(pod: Json) -> URL | None:
    ports = [
        port["containerPort"]
        for container in pod["spec"]["containers"]
        for port in container.get("ports", ())
        if port.get("name") == trainer.PROGRESS_PORT_NAME
    ]
    host = pod.get("status", {}).get("podIP")
    if not (ports and host) or pod_state.state(pod, trainer.CONTAINER, "running") is None:
        return None
    return URL.build(scheme="http", host=host, port=ports[0], path=PROGRESS_PATH)


async def fetch_report(session: aiohttp.ClientSession, pod: Json) -> ProgressReport | None:
    """None when there is no valid answer. The pod runs users' code, so its answer is not trusted.

    Raises NewerFormat if the pod's image is too new for this operator.
    """
    if (url := _address(pod)) is None:
        return None
    body = b""
    try:
        async with session.get(
            url, timeout=_TIMEOUT, allow_redirects=False, auto_decompress=False
        ) as response:
            async for chunk in response.content.iter_any():
                if len(body := body + chunk) > MAX_PROGRESS_BYTES:
                    return None
        formats.PROGRESS.check(body, f"Pod {pod['metadata']['name']}")
        return ProgressReport.model_validate_json(body)
    except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
        logger.debug("No progress from %s: %s", pod["metadata"]["name"], error)
        return None
