"""Sends one rank's requests to the run's servers, and sees each through new weights and lost servers."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from grpo_api.base import Json
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.sampling import outages
from grpo_trainer.sampling.balance import Balance, Server
from grpo_trainer.sampling.continuation import Completion
from grpo_trainer.sampling.slots import Slots
from grpo_trainer.sampling.vllm_parameters import request_parameters, user_parameters
from grpo_trainer.sampling.wire import (
    COMPLETIONS_PATH,
    HTTP_ERRORS,
    SERVERS_PATH,
    SHORT_WAIT,
    VERSION_HEADER,
    Listing,
)

# A request is one completion, so that it can be graded as soon as it ends; vLLM's prefix cache reads a
# group's prompt once. This many from all ranks keep the batch of one copy of the model full.
_REQUESTS_FOR_EACH_COPY = 768
_LISTINGS_A_SECOND = 50  # as many as rank 0 is asked for, by all ranks
_LIST_EVERY_SECONDS = 0.25
_AVOID_SECONDS = 1
_QUIET_WAIT_SECONDS = 5
# A request that brings down every server it is sent to must not go round for ever.
_FAILURES_BORNE = 8


class _Elsewhere(Exception):
    """The server has not answered, so the request goes to another."""

    def __init__(self, failure: str | None = None) -> None:
        self.failure = failure
        """It is set if the request may have been the cause."""


@dataclass(frozen=True)
class Listeners:
    """They are called in the router's event loop."""

    on_progress: Callable[[], None]
    on_wait: Callable[[str | None], None]
    """It gets the reason while requests wait and there is no server, and None when that is over."""


class Router:
    """It belongs to the event loop of its session, which carries the run's token."""

    def __init__(
        self,
        spec: GRPORunSpec,
        session: aiohttp.ClientSession,
        stop_ids: Sequence[int],
        text: Callable[[Sequence[int]], str],
        rank: int = 0,
    ) -> None:
        self._spec, self._session, self._stop_ids, self._text = spec, session, stop_ids, text
        self._overrides, self._balance, self._slots = user_parameters(spec), Balance(rank), Slots()
        self._listing, self._listed = Listing(), asyncio.Event()
        self._servers: dict[str, Server] = {}
        self._deadlines: defaultdict[Server, set[asyncio.Timeout]] = defaultdict(set)
        self._version = self._version_before = 0
        self._waiting = 0
        self._failure: Exception | None = None

    async def require(self, version: int) -> None:
        """From now on, only weights of that version or a later one may answer."""
        self._version_before, self._version = self._version, version
        self._balance.forget()

    async def run(self, roster_url: str, listeners: Listeners) -> None:
        """Follows the roster. Goes on until it is cancelled."""
        served_at, was_waiting = time.monotonic(), False
        while True:
            with contextlib.suppress(*HTTP_ERRORS):  # if rank 0 has gone, torchrun ends this rank
                async with self._session.get(roster_url + SERVERS_PATH, timeout=SHORT_WAIT) as response:
                    response.raise_for_status()
                    self._take(Listing.model_validate_json(await response.read()), listeners.on_progress)
            now = time.monotonic()
            served_at = served_at if self._waiting else now
            waited = now - served_at
            self._failure = self._failure or outages.failure(self._listing, self._spec, waited)
            reason = outages.reason(self._listing, self._spec) if waited > _QUIET_WAIT_SECONDS else None
            if reason or was_waiting:
                listeners.on_wait(reason)
            was_waiting = reason is not None
            self._listed.set()
            self._listed = asyncio.Event()
            await asyncio.sleep(max(_LIST_EVERY_SECONDS, self._spec.workers.world_size / _LISTINGS_A_SECOND))

    def _take(self, listing: Listing, on_progress: Callable[[], None]) -> None:
        before, self._listing = self._servers, listing
        has_serving = any(report.state == "serving" for report in listing.servers)
        self._servers = {}
        for report in listing.servers:
            # One that seems stuck may only be slow, and is better than none.
            if report.state == "serving" or (report.state == "stuck" and not has_serving):
                server = self._servers[report.id] = before.get(report.id) or Server(report)
                if server.own and report.tokens != server.report.tokens:  # an idle one's probes are no work
                    on_progress()
                if report != server.report and self._spec.workers.world_size > 1:
                    server.others = max(report.requests - server.own, 0)
                server.report = report
        # One that is leaving hands back what it has sampled. A machine that has vanished closes nothing.
        kept = self._servers.keys() | {report.id for report in listing.servers if report.state == "leaving"}
        for server in [server for server in self._deadlines if server.report.id not in kept]:
            for deadline in self._deadlines.pop(server):
                deadline.reschedule(0)
        gpus = self._spec.sidecar_gpus or self._spec.pool_gpus
        copies = max(len(self._servers), 1) * max(gpus // self._spec.rollout.tensor_parallel, 1)
        self._slots.resize(max(copies * _REQUESTS_FOR_EACH_COPY // self._spec.workers.world_size, 1))

    async def complete(self, request: Request) -> Rollout:
        completion = Completion(request, self._spec.rollout.max_completion_tokens, self._stop_ids, self._text)
        failures, was_sent_back = 0, False
        async with self._slots.taken(request.group):
            while True:
                server = await self._choose(request.group, was_sent_back=was_sent_back)
                try:
                    choice, version = await self._ask(server, completion.rest)
                except _Elsewhere as elsewhere:
                    server.avoid_until, was_sent_back = time.monotonic() + _AVOID_SECONDS, True
                    failures += elsewhere.failure is not None
                    if failures > _FAILURES_BORNE:
                        raise SidecarError(
                            f"A request has failed {failures} times. {elsewhere.failure}"
                        ) from None
                    continue
                if choice["finish_reason"] == "abort" and self._overrides:
                    continue  # only a server that leaves aborts these, and vLLM cannot resume a grammar
                if rollout := completion.add(choice, version):
                    return rollout
                failures, was_sent_back = 0, False

    async def _choose(self, group: int, *, was_sent_back: bool) -> Server:
        while True:
            if self._failure:
                raise self._failure
            now = time.monotonic()
            if usable := [server for server in self._servers.values() if server.avoid_until <= now]:
                # Just after an update all are one version behind, and their gates hold requests meanwhile.
                version = self._version if was_sent_back else self._version_before
                return self._balance.choose([each for each in usable if each.has(version)] or usable, group)
            self._waiting += 1
            try:
                await self._listed.wait()
            finally:
                self._waiting -= 1

    def _body(self, request: Request) -> Json:
        return {
            **request_parameters(request, self._spec.rollout, self._stop_ids, self._overrides),
            "prompt": list(request.prompt_ids),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            # Older groups are due sooner, and must not queue behind new ones after an interruption.
            **({"priority": request.group} if self._spec.rollout.overlap else {}),
        }

    async def _ask(self, server: Server, request: Request) -> tuple[Json, int]:
        """Gives vLLM's choice, and the version of the weights that made it."""
        url, headers = server.report.url + COMPLETIONS_PATH, {VERSION_HEADER: str(self._version)}
        deadlines, deadline = self._deadlines[server], asyncio.timeout(None)
        server.own += 1
        try:
            async with deadline:
                deadlines.add(deadline)
                async with self._session.post(url, json=self._body(request), headers=headers) as response:
                    answer = await response.read()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise _Elsewhere from None
        except TimeoutError:
            raise (_Elsewhere() if deadline.expired() else outages.too_slow(self._spec)) from None
        except HTTP_ERRORS as error:
            raise _Elsewhere(f"The last server hung up: {error}") from None
        finally:
            server.own -= 1
            deadlines.discard(deadline)
        if response.ok:
            return json.loads(answer)["choices"][0], int(response.headers[VERSION_HEADER])
        problem = f"vLLM answered with {response.status}: {answer[:1000].decode(errors='replace')}"
        if response.status == HTTPStatus.BAD_REQUEST:
            raise RunFailure("InvalidSpec", problem)
        raise _Elsewhere(None if response.status == HTTPStatus.SERVICE_UNAVAILABLE else problem)
