"""Lets one of the operator's replicas work at a time."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from grpo_api.base import Json
from grpo_operator.kinds import Kind
from grpo_operator.kube_api import REQUEST_ERRORS, KubeApi

logger = logging.getLogger(__name__)

_KIND = Kind("coordination.k8s.io/v1", "leases")
_DURATION_SECONDS, _RENEW_WITHIN_SECONDS, _PAUSE_SECONDS = 15, 10, 1


class Lease:
    """The client library's election never gives a Lease back, so each upgrade would wait it out."""

    def __init__(self, api: KubeApi, namespace: str, name: str, identity: str) -> None:
        self._api, self._namespace, self._name, self._identity = api, namespace, name, identity
        # By this clock alone: the holder's may differ.
        self._seen: tuple[Json | None, float] = (None, 0.0)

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
            try:
                if await self._write(self._identity):
                    return
            except REQUEST_ERRORS as error:
                logger.warning("Lease %s: %r", self._name, error)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def hold_during(self, work: Callable[[], Awaitable[None]]) -> None:
        """Works while it has the Lease. Stops the work and raises TimeoutError before that could lapse."""
        await self._claim()
        logger.info("%s now leads", self._identity)
        task = asyncio.ensure_future(work())
        try:
            while not task.done():
                async with asyncio.timeout(_RENEW_WITHIN_SECONDS):
                    await asyncio.sleep(2 * _PAUSE_SECONDS)
                    await self._claim()
            task.result()
        finally:
            task.cancel()
            await asyncio.wait([task])
            with contextlib.suppress(*REQUEST_ERRORS):
                await asyncio.wait_for(self._write(""), 3)
