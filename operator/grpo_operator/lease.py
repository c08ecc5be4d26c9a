"""Lets one of the operator's replicas work at a time."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from grpo_api.base import Json
from grpo_operator.kinds import Kind
from grpo_operator.kube_api import REQUEST_ERRORS, KubeApi

logger = logging.getLogger(__name__)

_KIND = Kind("coordination.k8s.io/v1", "leases")
_DURATION_SECONDS, _HELD_SECONDS, _PAUSE_SECONDS = 15, 10, 1
# A connection that has gone silent must leave time to try another.
_REQUEST_SECONDS = 4


class Lease:
    """The client library's election never gives a Lease back, so each upgrade would wait it out."""

    def __init__(self, api: KubeApi, namespace: str, name: str, identity: str) -> None:
        self._api, self._namespace, self._name, self._identity = api, namespace, name, identity
        # By this clock alone: the holder's may differ.
        self._seen: tuple[Json | None, float] = (None, 0.0)
        self._held_until = -math.inf

    def seconds_left(self) -> float:
        """For so long this replica may act. Another takes over 5 s later at the earliest."""
        return self._held_until - time.monotonic()

    async def _write(self, holder: str) -> bool:
        """Sets the holder, unless another replica has the Lease."""
        path = _KIND.path(self._namespace, self._name)
        lease = await self._api.get(path)
        old = lease["spec"] if lease else {}
        if old != self._seen[0]:
            self._seen = (old, time.monotonic())
        is_expired = time.monotonic() - self._seen[1] > _DURATION_SECONDS
        if (old.get("holderIdentity") or self._identity) != self._identity and not (holder and is_expired):
            return False
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": _DURATION_SECONDS, "renewTime": now}
        # The resource version in `lease` makes one of two rivals fail.
        body = (lease or {"metadata": {"name": self._name}}) | {"spec": spec}
        await self._api.call(
            "PUT" if lease else "POST", path if lease else _KIND.path(self._namespace), body=body
        )
        return True

    async def _claim(self) -> None:
        while True:
            asked = (
                time.monotonic()
            )  # a rival's count may start at any time after this, however late the answer
            try:
                if await asyncio.wait_for(self._write(self._identity), _REQUEST_SECONDS):
                    self._held_until = asked + _HELD_SECONDS
                    return
            except REQUEST_ERRORS as error:
                logger.warning("Lease %s: %r", self._name, error)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _lead(self, work: Callable[[], Awaitable[None]]) -> None:
        task = asyncio.ensure_future(work())
        try:
            with contextlib.suppress(TimeoutError):
                while not task.done():
                    async with asyncio.timeout(self.seconds_left()):
                        await asyncio.sleep(2 * _PAUSE_SECONDS)
                        await self._claim()
            if task.done():
                task.result()
        finally:
            self._held_until = -math.inf
            task.cancel()
            await asyncio.wait([task])

    async def work_while_held(self, work: Callable[[], Awaitable[None]]) -> None:
        """Stops the work before the Lease could lapse, and starts it again whenever it has the Lease."""
        try:
            while True:
                await self._claim()
                logger.info("%s now leads", self._identity)
                await self._lead(work)
                logger.warning("%s could not renew the Lease, and has stopped", self._identity)
        finally:
            with contextlib.suppress(*REQUEST_ERRORS):
                await asyncio.wait_for(self._write(""), 3)
