"""Keeps a vLLM server on the learner's newest weights, checks that it has them, and tells the roster."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol, TypeVar

import aiohttp

from grpo_trainer.sampling.server.gate import Gate
from grpo_trainer.sampling.server.probe import Probe
from grpo_trainer.sampling.server.vllm_client import VllmAway, VllmClient, VllmFault
from grpo_trainer.sampling.wire import HTTP_ERRORS, SERVERS_PATH, SHORT_WAIT, Release, ServerReport, State

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 1
_PROBE_EVERY_SECONDS = 60
# It is well above the time to read one long prompt, in which no token is counted.
_STUCK_SECONDS = 120
_LOADS_BEFORE_GIVING_UP = 2


class WeightsUnavailable(Exception):
    """The newest weights cannot be had for now. Those that vLLM holds are as good as they were."""


class Supply(Protocol):
    """Puts the learner's weights into a folder that vLLM can read."""

    folder: Path

    async def has_news(self, version: int | None, seconds: float) -> bool:
        """Waits up to that long for weights of another version."""

    def newest(self) -> AbstractAsyncContextManager[Release]:
        """The folder holds that release, and stays as it is within the context."""


class Keeper:
    def __init__(
        self,
        vllm: VllmClient,
        gate: Gate,
        supply: Supply,
        url: str,
        on_loaded: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """`url` is the gate's. `on_loaded` comes after each load that has passed, before any request."""
        self._vllm, self._gate, self._supply, self._on_loaded = vllm, gate, supply, on_loaded
        self._id, self._url, self._changed = uuid.uuid4().hex, url, asyncio.Event()
        self.state: State = "starting"
        self.problem = ""
        self._release: Release | None = None
        """The last that vLLM was given."""
        self._passed: Probe | None = None
        self._failed_loads, self._probed_at, self._is_asking = 0, 0.0, False
        self._tokens, self._moved_at = 0.0, time.monotonic()
        self._seconds, self._counted_at = 0.0, time.monotonic()

    async def keep_reporting(self, session: aiohttp.ClientSession, roster_url: str) -> None:
        """Goes on until it is cancelled."""
        while True:
            self._changed.clear()
            await self.report(session, roster_url)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_SECONDS):
                    await self._changed.wait()

    async def keep_current(self) -> None:
        """Goes on until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_tokens())
            await self._take_turns()

    async def report(self, session: aiohttp.ClientSession, roster_url: str) -> None:
        self._count_seconds()
        report = ServerReport(
            id=self._id,
            url=self._url,
            state=self.state,
            problem=self.problem,
            version=self._gate.version,
            requests=self._gate.requests,
            tokens=self._tokens,
            seconds=self._seconds,
            idle_seconds=max(self._seconds - self._gate.busy_seconds, 0),
        )
        with contextlib.suppress(*HTTP_ERRORS):  # the next one follows in a moment
            async with session.post(roster_url + SERVERS_PATH, json=report.model_dump(), timeout=SHORT_WAIT):
                pass

    def _count_seconds(self) -> None:
        now = time.monotonic()
        self._seconds += now - self._counted_at if self.state == "serving" else 0
        self._counted_at = now

    def become(self, state: State, problem: str = "") -> None:
        self._count_seconds()
        self.state, self.problem = state, problem
        self._changed.set()

    async def _take_turns(self) -> None:
        while True:
            try:
                await self._take_turn()
                continue
            except WeightsUnavailable as error:
                logger.warning("%s", error)
            except VllmAway as error:
                self._gate.disown()
                self._release, self._failed_loads = None, 0
                self.become("starting", str(error))
            except (VllmFault, TimeoutError) as error:
                self._gate.disown()
                self._failed_loads += 1
                is_given_up = self._failed_loads >= _LOADS_BEFORE_GIVING_UP
                self.become(
                    "wrong" if is_given_up else "starting", str(error) or "loading weights took too long"
                )
            await asyncio.sleep(_TICK_SECONDS)

    async def _take_turn(self) -> None:
        """One that has been given up gets another chance with the next release, or after a restart."""
        release = self._release
        if not await self._ask(self._vllm.holds(self._gate.version)) and self._gate.version is not None:
            raise VllmAway("vLLM has restarted")
        is_settled = release is not None and (self._gate.version is not None or self.state == "wrong")
        if await self._supply.has_news(release.version if release and is_settled else None, _TICK_SECONDS):
            await self._load()
        elif release and self._gate.version is not None and self._is_probe_due:
            await self._probe(release)
            self.become("serving")

    @property
    def _is_probe_due(self) -> bool:
        """The requests of one that is stuck go elsewhere, so only a probe can show that it works again."""
        return self.state == "stuck" or time.monotonic() - self._probed_at > _PROBE_EVERY_SECONDS

    async def _load(self) -> None:
        async with self._supply.newest() as release:
            self._release = release
            await self._gate.close(interrupts=release.interrupts)
            async with asyncio.timeout(release.timeout_seconds):
                await self._vllm.reload(self._supply.folder, release.version, is_for_cpu=release.is_for_cpu)
        await self._probe(release)
        if self._on_loaded:
            await self._on_loaded()
        self._failed_loads, self._moved_at = 0, time.monotonic()
        self._gate.open(release.version)
        self.become("serving")

    async def _probe(self, release: Release) -> None:
        """A checksum proves the files. This proves what vLLM has made of them."""
        probe = Probe.of(release, await self._ask(self._vllm.logprobs_of(release.probe_ids)))
        self._probed_at = time.monotonic()
        if fault := probe.fault(self._passed):
            raise VllmFault(fault)
        self._passed = probe

    async def _ask(self, question: Awaitable[T]) -> T:
        self._is_asking = True
        try:
            return await question
        finally:
            self._is_asking = False

    async def _watch_tokens(self) -> None:
        """A vLLM whose engine is frozen still answers, so only its count of tokens shows that it works."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            has_work = self._gate.requests > 0 or self._is_asking
            tokens = await self._vllm.count_tokens() if has_work else None
            has_moved = tokens is not None and tokens != self._tokens
            if tokens is not None:
                self._tokens = tokens
            if has_moved or not has_work:
                self._moved_at = time.monotonic()
            elif self.state == "serving" and time.monotonic() - self._moved_at > _STUCK_SECONDS:
                self.become("stuck", f"vLLM has made no token for {_STUCK_SECONDS:g} s")
