"""Starts the pod, follows its log, and deletes it."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Callable

import aiohttp

from grpo_api.base import Json
from grpo_api.errors import InputError, Outage
from grpo_cli.gpu_check.pod import CONTAINER
from grpo_cli.targets import is_refusal
from grpo_operator import causes, parsing
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import REQUEST_ERRORS, ApiError, KubeApi
from grpo_operator.settings import Settings
from grpo_operator.views import Pod

_NO_TESTS = 5  # an exit status of pytest
_POLL_SECONDS = 1
_OUTAGE_SECONDS = 120
# A test can be silent for longer. The log is then opened again, which also ends a wait on a dead connection.
_LOG_TIMEOUT = aiohttp.ClientTimeout(connect=30, sock_read=300)


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


async def operator_settings(api: KubeApi) -> Settings:
    """The images and pull Secrets that the chart has given the operator."""
    query = {"labelSelector": f"app.kubernetes.io/name={Settings.operator_name}"}
    fix = "Name the image with --set workers.image=IMAGE."
    try:
        listed = await api.call("GET", f"{KINDS['Deployment'].root}/deployments", query=query)
    except ApiError as error:
        if error.status != 403:
            raise
        raise InputError(f"You may not list Deployments, so the chart's images are unknown. {fix}") from None
    found = set()
    for deployment in listed["items"]:
        variables = deployment["spec"]["template"]["spec"]["containers"][0].get("env", ())
        found.add(
            Settings.from_environment(
                {v["name"]: v.get("value", "") for v in variables if "IMAGE" in v["name"]}
            )
        )
    if len(found) != 1:
        what = "operators with different images" if found else "no operator whose images could be used"
        raise InputError(f"The cluster has {what}. {fix}")
    return found.pop()


class RunningPod:
    def __init__(self, api: KubeApi, namespace: str, name: str) -> None:
        self._api, self._path, self.name = api, KINDS["Pod"].path(namespace, name), name

    async def _get(self) -> Pod | None:
        """Outlasts a short outage of the API server, since the tests can take an hour."""
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            try:
                found = await self._api.get(self._path)
                return parsing.pod(found) if found else None
            except REQUEST_ERRORS as error:
                if is_refusal(error) or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def wait_for_start(self, seconds: float) -> None:
        deadline, told = time.monotonic() + seconds, ""
        while (pod := await self._get()) and not pod.is_over:
            if pod.container(CONTAINER).has_started:
                say(f"It runs on the node {pod.node}.")
                return
            obstacle = causes.obstacle(pod)
            message = obstacle.message if obstacle else "Waiting for a node, and for it to pull the image."
            if time.monotonic() > deadline:
                raise Outage(f"The pod has not started within --wait-seconds ({seconds:g}). {message}")
            if message != told:
                say(told := message)
            await asyncio.sleep(_POLL_SECONDS)

    async def _log_lines(self) -> AsyncIterator[bytes]:
        query, rest = {"container": CONTAINER, "follow": "true"}, b""
        async with self._api.open("GET", f"{self._path}/log", query=query, timeout=_LOG_TIMEOUT) as response:
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    yield line

    async def follow(self, on_line: Callable[[str], None]) -> Pod | None:
        """Gives each line of the log once, however often the stream breaks. Returns the pod as it ended."""
        given = 0
        while True:
            # Looked at first, so that the last reading of the log is of a pod that had ended.
            pod, number = await self._get(), 0
            is_over = pod is None or pod.is_over
            try:
                async for line in self._log_lines():
                    if (number := number + 1) > given:
                        given = number
                        on_line(line.decode(errors="replace"))
            except REQUEST_ERRORS as error:
                if isinstance(error, ApiError) and error.status in (401, 403):
                    raise
            if is_over:
                return pod
            await asyncio.sleep(_POLL_SECONDS)

    async def delete(self) -> None:
        try:
            await self._api.call("DELETE", self._path)
        except REQUEST_ERRORS as error:
            if not (isinstance(error, ApiError) and error.status == 404):
                say(f"The pod {self.name} could not be deleted, so delete it yourself: {error}")


@contextlib.asynccontextmanager
async def started(api: KubeApi, namespace: str, pod: Json) -> AsyncIterator[RunningPod]:
    made = await api.call("POST", KINDS["Pod"].path(namespace), body=pod)
    running = RunningPod(api, namespace, made["metadata"]["name"])
    try:
        say(f"Made the pod {namespace}/{running.name}, from {pod['spec']['containers'][0]['image']}.")
        yield running
    finally:
        await running.delete()


def early_ending(pod: Pod | None) -> str | None:
    """Why the pod ended, unless pytest ran its tests to the end."""
    if pod is None or pod.is_deleting:
        return "The pod was deleted."
    if pod.reason == "DeadlineExceeded":
        return "The tests took longer than --timeout-seconds. Raise it, or choose fewer with -k."
    if pod.reason or (ended := pod.container(CONTAINER).ended) is None:
        return f"The pod ended as {pod.reason or pod.phase}. {pod.message}"
    if ended.reason == "OOMKilled":
        return "The pod ran out of memory. Raise it with --set workers.resources.limits.memory=SIZE."
    if ended.code == _NO_TESTS:
        return "-k matches no test."
    return None if ended.code in (0, 1) else f"pytest exited with status {ended.code}."
