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
from grpo_trainer.sampling.wire import (
    GIVEN_UP,
    HTTP_ERRORS,
    SERVERS_PATH,
    SHORT_WAIT,
    Release,
    ServerReport,
    State,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS = 1
_PROBE_EVERY_SECONDS = 60
# It is well above the time to read one long prompt, in which no token is counted.
_STUCK_SECONDS = 120
_LOADS_BEFORE_GIVING_UP, _FETCHES_BORNE = 2, 3
# A load hangs if it takes this long, and that many times as long as the slowest before it.
_LOAD_SECONDS, _TIMES_SLOWEST_LOAD = 300, 4


class WeightsUnavailable(Exception):
    """The newest weights cannot be had for now. Those that vLLM holds are as good as they were."""


class _Disagreement(VllmFault):
    """vLLM has loaded the weights, and is not the learner's model."""


class Supply(Protocol):
    """Puts the learner's weights into a folder that vLLM can read."""

    folder: Path

    async def has_news(self, version: int | None, seconds: float) -> bool:
        """Waits up to that long for weights of another version."""

    async def fetch(self) -> Release:
        """Brings the newest release into the folder, while vLLM goes on sampling."""

    def held(self) -> AbstractAsyncContextManager[Release]:
        """The folder holds that release or a later one, and stays as it is within the context."""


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
        self._slowest_load: float | None = None
        self._failed_fetches = 0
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
                self.note_failed_fetch(error)
            except VllmAway as error:
                self._gate.disown()
                self._release, self._failed_loads = None, 0
                self.become("starting", str(error))
            except VllmFault as error:
                self._gate.disown()
                self._failed_loads += 1
                if self._failed_loads < _LOADS_BEFORE_GIVING_UP:
                    self.become("starting", str(error))
                else:
                    self.become("wrong" if isinstance(error, _Disagreement) else "broken", str(error))
            except TimeoutError:
                self._gate.disown()
                self.become("broken", "vLLM hangs while it loads weights")
            await asyncio.sleep(_TICK_SECONDS)

    def note_failed_fetch(self, error: WeightsUnavailable) -> None:
        logger.warning("The server lacks the newest weights, since %s", error)
        self._failed_fetches += 1
        if self._failed_fetches > _FETCHES_BORNE:
            self._gate.refuse()
            self.become("starting", str(error))

    async def _take_turn(self) -> None:
        """One that has been given up gets another chance with the next release, or after a restart."""
        release = self._release
        if not await self._ask(self._vllm.holds(self._gate.version)) and self._gate.version is not None:
            raise VllmAway("vLLM has restarted")
        is_settled = release is not None and (self._gate.version is not None or self.state in GIVEN_UP)
        if await self._supply.has_news(release.version if release and is_settled else None, _TICK_SECONDS):
            await self._load()
        elif release and self.state in ("serving", "stuck") and self._is_probe_due:
            await self._probe(release)
            self.become("serving")

    @property
    def _is_probe_due(self) -> bool:
        """The requests of one that is stuck go elsewhere, so only a probe can show that it works again."""
        return self.state == "stuck" or time.monotonic() - self._probed_at > _PROBE_EVERY_SECONDS

    async def _load(self) -> None:
        interrupts, self._failed_fetches = (await self._supply.fetch()).interrupts, 0
        # Not within `held`, for which the learner of a sidecar would wait as long as the longest answer.
        await self._gate.close(interrupts=interrupts)
        async with self._supply.held() as release:
            self._release, started = release, time.monotonic()
            async with asyncio.timeout(self._load_limit(release)):
                await self._vllm.reload(self._supply.folder, release.version, is_for_cpu=release.is_for_cpu)
            self._slowest_load = max(self._slowest_load or 0, time.monotonic() - started)
        await self._probe(release)
        if self._on_loaded:
            await self._on_loaded()
        self._failed_loads, self._moved_at = 0, time.monotonic()
        self._gate.open(release.version)
        self.become("serving")

    def _load_limit(self, release: Release) -> float:
        if self._slowest_load is None:
            return release.timeout_seconds
        return min(max(_LOAD_SECONDS, _TIMES_SLOWEST_LOAD * self._slowest_load), release.timeout_seconds)

    async def _probe(self, release: Release) -> None:
        """A checksum proves the files. This proves what vLLM has made of them."""
        probe = Probe.of(release, await self._ask(self._vllm.logprobs_of(release.probe_ids)))
        self._probed_at = time.monotonic()
        if fault := probe.fault(self._passed):
            raise _Disagreement(fault)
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
