"""How weights reach a pool: rank 0 offers them over HTTP, and each server pulls what has changed."""

import asyncio
import contextlib
import shutil

import aiohttp
import torch
from aiohttp import web

from grpo_api.contract import PATCH_SHARE
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.sampling.policy import Policy
from grpo_trainer.sampling.wire import RELEASES_PATH, Release
from grpo_trainer.storage.weights import size_in_bytes
from grpo_trainer.transfer.source import WeightSource

_RELEASES_KEPT = 64
_LONG_POLL_SECONDS = 1
# One server can be on a broken machine. If several disagree and none agrees, the settings are at fault.
_MISMATCHES_BORNE = 2


class PoolDelivery:
    def __init__(self, spec: GRPORunSpec, policy: Policy, pod: Pod) -> None:
        assert spec.rollout.pool
        assert pod.pool_port is not None, "the trainer of a pool is told where to listen"
        self.mismatches_borne = min(spec.rollout.pool.replicas - 1, _MISMATCHES_BORNE)
        self.address = pod.progress_address[0], pod.pool_port
        self.token: str | None = pod.pool_token
        folder, dtype = pod.weights_dir if pod.rank == 0 else None, getattr(torch, spec.dtype)
        needed = size_in_bytes(policy.model, dtype) * (1 + PATCH_SHARE)
        if folder and needed > shutil.disk_usage(folder).free:
            raise RunFailure(
                "InvalidSpec",
                f"The first trainer pod keeps a copy of the weights for the pool, and its disk lacks the "
                f"{needed / 2**30:.1f} GiB. Choose nodes with more, through spec.workers.nodeSelector.",
            )
        self._source = WeightSource(policy.model, dtype, folder, policy.folder)
        self._releases: dict[int, Release] = {}
        self._newest: int | None = None
        self._announced = asyncio.Event()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(RELEASES_PATH, self._await_news),
            web.get(RELEASES_PATH + r"/{version:\d+}", self._describe),
            *self._source.routes(),
        ]

    async def run(self, session: aiohttp.ClientSession, token: str, roster_url: str) -> None:
        """Does nothing, since the servers have pods of their own."""

    def deliver(self, release: Release, loop: BackgroundLoop) -> dict[str, float]:
        # A server can pull a version before it is announced, so it is described first.
        recent = list(self._releases.items())[-_RELEASES_KEPT:]
        self._releases = dict([*recent, (release.version, release)])
        sent = self._source.publish(release.version)
        loop.wait(self._announce(release.version))
        return {"weights/sent_bytes": sent}

    async def _announce(self, version: int) -> None:
        self._newest = version
        self._announced.set()
        self._announced = asyncio.Event()

    async def _await_news(self, request: web.Request) -> web.Response:
        """Gives the newest version. If the server has that already, it first waits a moment for the next."""
        if self._newest is None or request.query.get("have") == str(self._newest):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._announced.wait(), _LONG_POLL_SECONDS)
        return web.json_response(self._newest)

    async def _describe(self, request: web.Request) -> web.Response:
        if (release := self._releases.get(int(request.match_info["version"]))) is None:
            raise web.HTTPNotFound
        return web.json_response(text=release.model_dump_json())
