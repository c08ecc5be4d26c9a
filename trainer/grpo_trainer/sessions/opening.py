"""Gets a session, through full replicas and outages."""

import asyncio
import contextlib
import os
import random
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial

from grpo_api.contract import Env
from grpo_api.session_pods import is_image_name
from grpo_trainer.core.errors import RewardError, SandboxUnavailable
from grpo_trainer.rewards.code.router import Router
from grpo_trainer.runtime.outage_wait import OnWait, OutageWait
from grpo_trainer.runtime.playing_now import EPISODE, waiting
from grpo_trainer.sessions.connection import BadImage, Connection, RouterFull, SessionLost, connect
from grpo_trainer.sessions.session import Session

_RETRY_SECONDS = 0.25
_MAX_DOUBLINGS = 5
# Not the global generator, which episodes may have seeded.
_jitter = random.Random()


@contextlib.asynccontextmanager
async def open_session(
    *,
    image: str | None = None,
    url: str | None = None,
    token: str | None = None,
    on_wait: OnWait = lambda reason: None,
    max_wait_seconds: float | None = None,
) -> AsyncIterator[Session]:
    """A new session, which ends with the block. Without `url`, the router and its token are the pod's.

    With `image` it is a pod, and raises `BadImage` if none can start from that. None takes the run's
    `sandbox.pods.image`, if there is one. An empty text is never a pod.

    It waits for as long as the router is full. An outage raises `SandboxUnavailable` after
    `max_wait_seconds`, and None waits for ever. `on_wait` is called with the reason during an outage, and
    with None after it.
    """
    if url is None:
        url, token = os.environ.get(Env.SANDBOX_URL), token or os.environ.get(Env.SANDBOX_TOKEN)
    if not url:
        raise RewardError(
            "a session needs the sandbox router, and this run has none. Set spec.sandbox.sessions, if only "
            f"to {{}}. Outside a run, set {Env.SANDBOX_URL} and {Env.SANDBOX_TOKEN}."
        )
    if image and not is_image_name(image):
        raise BadImage(
            f"{image!r:.80} is not the name of an image, such as registry.example.com/team/app:1.0"
        )
    async with contextlib.AsyncExitStack() as stack:
        with waiting():
            connection = await _connect_patiently(
                stack, partial(connect, Router(url, token), image), on_wait, max_wait_seconds
            )
        yield Session(connection)


async def _connect_patiently(
    stack: contextlib.AsyncExitStack,
    connect_once: Callable[[], AbstractAsyncContextManager[Connection]],
    on_wait: OnWait,
    limit: float | None,
) -> Connection:
    failures = 0
    with OutageWait(on_wait, limit, SandboxUnavailable.given_up) as wait:
        while True:
            try:
                return await stack.enter_async_context(connect_once())
            except RouterFull as error:
                failures, reason = 0, str(error)
                wait.end()
            except SessionLost as error:
                failures, reason = failures + 1, str(error)
                wait.report(reason)
            if episode := EPISODE.get():
                episode.wait_reason = f"Episodes wait for sandbox sessions: {reason}."
            # Episodes that were refused together must not come back together.
            await asyncio.sleep(_RETRY_SECONDS * 2 ** min(failures, _MAX_DOUBLINGS) * _jitter.uniform(0.5, 1))
