"""How weights reach a sidecar: the first rank of its pod writes them to a volume that both have."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import torch
from aiohttp import web

from grpo_api.contract import ADAPTERS_FILE
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.sampling.outages import too_slow
from grpo_trainer.sampling.policy import Policy
from grpo_trainer.sampling.server.gate import Gate
from grpo_trainer.sampling.server.keeper import Keeper
from grpo_trainer.sampling.server.vllm_client import VllmClient
from grpo_trainer.sampling.wire import Release, listen
from grpo_trainer.storage.weights import can_send_adapters, size_in_bytes, write_adapters, write_weights

logger = logging.getLogger(__name__)

_START_PAUSE_SECONDS = 0.5


class _Volume:
    """The keeper's supply. The weights stay there, for a vLLM that restarts."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._lock, self._changed = folder, asyncio.Lock(), asyncio.Event()
        self._release: Release | None = None

    async def begin_writing(self) -> None:
        await self._lock.acquire()

    async def end_writing(self, release: Release) -> None:
        self._release = release
        self._lock.release()
        self._changed.set()

    async def has_news(self, version: int | None, seconds: float) -> bool:
        self._changed.clear()
        if self._release is None or self._release.version == version:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)
        return self._release is not None and self._release.version != version

    async def fetch(self) -> Release:
        assert self._release
        return self._release

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[Release]:
        async with self._lock:
            assert self._release
            yield self._release


class SidecarDelivery:
    token: str | None = None

    def __init__(self, spec: GRPORunSpec, policy: Policy, pod: Pod) -> None:
        assert pod.sidecar_port, "a pod with a sidecar is told its port"
        self._model, self._dtype, self._port = policy.model, getattr(torch, spec.dtype), pod.sidecar_port
        # Other pods' ranks use this sidecar too, as when their own has restarted.
        self.address = pod.progress_address[0] if spec.workers.nodes > 1 else "127.0.0.1", 0
        self._volume = _Volume(pod.weights_dir) if pod.weights_dir and pod.local_rank == 0 else None
        # An image of the sidecar's own may lack the worker extension.
        self._sends_adapters = spec.rollout.sidecar.image is None and can_send_adapters(policy.model)
        self._has_base, self.mismatches_borne = False, spec.workers.nodes - 1
        if self._volume:
            _empty(self._volume.folder)
            self._check_room(spec, self._volume.folder)
            asyncio.run(self._await_start(spec))

    def _check_room(self, spec: GRPORunSpec, folder: Path) -> None:
        limit = spec.sidecar_weights_bytes if spec.rollout.sidecar.weights_size else math.inf
        needed = size_in_bytes(self._model, self._dtype)
        if needed > min(limit, shutil.disk_usage(folder).free):
            raise RunFailure(
                "InvalidSpec",
                f"The model's weights do not fit the volume that carries them to vLLM. Set "
                f"spec.rollout.sidecar.weightsSize to {math.ceil(needed * 1.05 / 2**30)}Gi or more.",
            )

    async def _await_start(self, spec: GRPORunSpec) -> None:
        """The first step would wait for it anyway, and its time would count as generating."""
        logger.info("Waiting for the vLLM sidecar")
        deadline = time.monotonic() + spec.rollout.sidecar.timeout_seconds
        async with contextlib.aclosing(VllmClient(self._port)) as vllm:
            while not await vllm.is_up():
                if time.monotonic() > deadline:
                    raise too_slow(spec)
                await asyncio.sleep(_START_PAUSE_SECONDS)

    def routes(self) -> list[web.RouteDef]:
        return []

    async def run(self, session: aiohttp.ClientSession, token: str, roster_url: str) -> None:
        if self._volume is None:
            return
        async with contextlib.AsyncExitStack() as stack:
            vllm = await stack.enter_async_context(contextlib.aclosing(VllmClient(self._port)))
            gate = Gate(vllm)
            runner, url = await listen(gate.routes(), token, *self.address)
            stack.push_async_callback(runner.cleanup)
            keeper = Keeper(vllm, gate, self._volume, url)
            await asyncio.gather(keeper.keep_current(), keeper.keep_reporting(session, roster_url))

    def deliver(self, release: Release, loop: BackgroundLoop) -> dict[str, float]:
        if self._volume is None:
            self._write(None)
            return {}
        loop.wait(self._volume.begin_writing())
        self._write(self._volume.folder)
        loop.wait(self._volume.end_writing(release))
        return {}

    def _write(self, folder: Path | None) -> None:
        if not self._sends_adapters:
            if folder:
                _empty(folder)
            write_weights(self._model, self._dtype, folder)
            return
        if not self._has_base:
            write_weights(self._model, self._dtype, folder, with_adapters=False)
            self._has_base = True
        write_adapters(self._model, folder and folder / ADAPTERS_FILE)


def _empty(folder: Path) -> None:
    for file in folder.iterdir():
        file.unlink()
