"""The Sidecar and Pool engines, which sample from vLLM servers. They differ in how weights get there."""

import asyncio
import atexit
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from typing import Protocol

import aiohttp
from aiohttp import web

from grpo_api.logprobs import gap_limit
from grpo_api.open_files import raise_open_file_limit
from grpo_api.spec import GRPORunSpec
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.outages import timeout_seconds
from grpo_trainer.sampling.policy import Policy
from grpo_trainer.sampling.remote import RemoteSampler
from grpo_trainer.sampling.roster import Roster
from grpo_trainer.sampling.router import Listeners, Router
from grpo_trainer.sampling.vllm_parameters import user_parameters
from grpo_trainer.sampling.wire import Release, listen, session_with

_PROBE_TEXT = (
    "A train leaves the station at nine in the morning and travels 120 kilometres in two hours. How fast "
    "does it go? To find the speed, divide the distance by the time: 120 / 2 = 60. So the train goes at 60 "
    "kilometres an hour."
)
_PROBE_TOKENS = 64
# The probe is not the model's own text, and rounding moves unlikely tokens more.
_PROBE_LENIENCE = 2


class Delivery(Protocol):
    """Takes the learner's weights to the servers. Every rank has one."""

    address: tuple[str, int]
    """Where rank 0 listens."""
    token: str | None
    """None if only the ranks need it, who then agree on one."""
    mismatches_borne: int

    def routes(self) -> list[web.RouteDef]:
        """What rank 0 serves beside the roster."""

    async def run(self, session: aiohttp.ClientSession, token: str, roster_url: str) -> None:
        """Does what this rank has to beside training, until it is cancelled."""

    def deliver(self, release: Release, loop: BackgroundLoop) -> dict[str, float]:
        """Returns metrics. It is a collective call, on the main thread, and waits for no server's pull."""


class ServedEngine:
    is_in_lockstep = False

    def __init__(
        self,
        spec: GRPORunSpec,
        policy: Policy,
        ranks: Ranks,
        delivery: Delivery,
        on_token: Callable[[], None],
        on_wait: Callable[[str | None], None],
    ) -> None:
        raise_open_file_limit()
        self._spec, self._policy, self._delivery, self._on_token = spec, policy, delivery, on_token
        tokens = min(_PROBE_TOKENS, spec.max_sequence_tokens - 1)
        self._probe_ids = policy.tokenizer.encode(_PROBE_TEXT)[:tokens]
        self._loop, self._stack = BackgroundLoop(), contextlib.AsyncExitStack()
        self._tasks: list[Future[None]] = []
        self._samplers: set[RemoteSampler] = set()
        self._delivered: dict[str, float] = {}
        atexit.register(self.close)
        self._roster, own = None, []
        if ranks.rank == 0:
            self._roster, token = Roster(mismatches_borne=delivery.mismatches_borne), delivery.token
            token = token or secrets.token_urlsafe(32)
            own = [(self._loop.wait(self._serve(self._roster, token)), token)]
            self._start(self._roster.run())
        ((url, token),) = ranks.gather(own)
        session = self._loop.wait(self._open_session(token))
        self._router = Router(spec, session, policy.stop_ids, policy.text, ranks.rank)
        self._start(self._router.run(url, Listeners(self._note_progress, on_wait)))
        self._start(delivery.run(session, token, url))

    async def _serve(self, roster: Roster, token: str) -> str:
        runner, url = await listen(
            [*roster.routes(), *self._delivery.routes()], token, *self._delivery.address
        )
        self._stack.push_async_callback(runner.cleanup)
        return url

    async def _open_session(self, token: str) -> aiohttp.ClientSession:
        return await self._stack.enter_async_context(session_with(token, timeout_seconds(self._spec)))

    def _start(self, work: Awaitable[None]) -> None:
        self._tasks.append(self._loop.start(work))

    def _note_progress(self) -> None:
        for sampler in self._samplers.copy():
            sampler.note_progress()

    def _check(self) -> None:
        """Raises what has ended any of the tasks that requests depend on."""
        for task in self._tasks:
            if task.done():
                task.result()

    def close(self) -> None:
        atexit.unregister(self.close)
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(TimeoutError):
            self._loop.start(self._close_connections()).result(timeout=3)
        self._loop.close()

    async def _close_connections(self) -> None:
        await asyncio.sleep(0)  # for the tasks to be cancelled
        await self._stack.aclose()

    def sync(self, policy_version: int) -> None:
        spec = self._spec
        release = Release(
            version=policy_version,
            probe_ids=self._probe_ids,
            probe_logprobs=self._policy.logprobs(self._probe_ids),
            gap_limit=gap_limit(spec) * _PROBE_LENIENCE,
            # A grammar, or a penalty on the answer's tokens, would start afresh where an answer is continued.
            interrupts=not user_parameters(spec),
            is_for_cpu=not (spec.sidecar_gpus or spec.pool_gpus),
            timeout_seconds=timeout_seconds(spec),
        )
        self._delivered = self._delivery.deliver(release, self._loop)
        self._loop.wait(self._router.require(policy_version))

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[RemoteSampler]:
        sampler = RemoteSampler(self._loop, self._router.complete, self._on_token, self._check)
        self._samplers.add(sampler)
        try:
            yield sampler
        finally:
            self._samplers.discard(sampler)
            sampler.close()

    def take_metrics(self) -> dict[str, float]:
        delivered, self._delivered = self._delivered, {}
        return self._roster.take_metrics() | delivered if self._roster else {}
