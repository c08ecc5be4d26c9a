"""Samples from the vLLM server in this rank's own pod."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import torch

from grpo_api.base import Json
from grpo_api.contract import ADAPTERS_FILE
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.core.rollout import OnDone, Request, Rollout, mean_entropy
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.remote import RemoteSampler
from grpo_trainer.sampling.vllm_steps import is_cut, parameters
from grpo_trainer.storage.weights import can_send_adapters, size_in_bytes, write_adapters, write_weights

logger = logging.getLogger(__name__)

# A request is one completion, so that it can be graded as soon as it ends; vLLM's prefix cache reads a
# group's prompt once. This many from each pod keep vLLM's batch full, within a limit of 1,024 open files.
_REQUESTS_AT_ONCE = 768
_TOKEN_COUNTERS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total")
_LOOK_SECONDS = 1
_RELOAD_PAUSE_SECONDS = 0.1
_LOOK_TIMEOUT = aiohttp.ClientTimeout(total=5)


class SidecarEngine:
    def __init__(
        self,
        spec: GRPORunSpec,
        *,
        model: Any,
        stop_token_ids: Sequence[int],
        port: int,
        weights_dir: Path | None,
        ranks: Ranks,
        on_progress: Callable[[], None],
    ) -> None:
        """One rank in each pod gets `weights_dir`, and looks after that pod's sidecar."""
        self._spec, self._model, self._ranks, self._on_progress = spec, model, ranks, on_progress
        self._url = f"http://127.0.0.1:{port}"
        self._weights_dir = weights_dir
        self._dtype = getattr(torch, spec.dtype)
        self._timeout = spec.rollout.sidecar.timeout_seconds
        self._stop_ids = stop_token_ids
        # An image of the sidecar's own may lack the worker extension.
        self._sends_adapters = spec.rollout.sidecar.image is None and can_send_adapters(model)
        self._has_base = False
        self._unread: str | None = None
        """The method that reads the weights which vLLM has yet to load."""
        if weights_dir is not None:
            self._check_room(weights_dir)
            self._await_start()
        ranks.wait()

    def _check_room(self, weights_dir: Path) -> None:
        needed, room = size_in_bytes(self._model, self._dtype), self._spec.sidecar_weights_bytes
        if needed > min(room, shutil.disk_usage(weights_dir).free):
            raise RunFailure(
                "InvalidSpec",
                f"The model's weights do not fit the volume that carries them to vLLM. Set "
                f"spec.rollout.sidecar.weightsSize to {math.ceil(needed * 1.05 / 2**30)}Gi or more.",
            )

    def _await_start(self) -> None:
        logger.info("Waiting for the vLLM sidecar")
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                self._call("GET", "/health")
                return
            except SidecarError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def _write(self) -> str:
        """Returns the method of vLLM's workers that reads it."""
        if not self._sends_adapters:
            write_weights(self._model, self._dtype, self._weights_dir)
            return "reload_weights"
        if not self._has_base:  # the frozen weights stay on the volume
            write_weights(self._model, self._dtype, self._weights_dir, with_adapters=False)
            self._has_base = True
        write_adapters(self._model, self._weights_dir and self._weights_dir / ADAPTERS_FILE)
        return "reload_weights_with_adapters"

    def sync(self, policy_version: int) -> None:
        self._unread = self._write()
        if not self._spec.rollout.overlap:  # otherwise the next generation does it, off the trainer's path
            self._reload(policy_version)
        self._ranks.wait()

    def _reload(self, policy_version: int) -> None:
        method, self._unread = self._unread, None
        if self._weights_dir is None:
            return
        path = {"weights_path": str(self._weights_dir)}
        self._call("POST", "/collective_rpc", {"method": method, "kwargs": path})
        if self._spec.sidecar_gpus == 0:
            self._call("POST", "/collective_rpc", {"method": "repack_for_cpu"})
        if not self._call("POST", "/reset_prefix_cache")["success"]:
            raise SidecarError("vLLM kept its prefix cache, which the old weights computed.")
        self._call("POST", "/update_weight_version", {"new_version": str(policy_version)})
        for file in () if self._sends_adapters else self._weights_dir.iterdir():
            file.unlink()

    def _version(self) -> str:
        return str(self._call("GET", "/weight_info")["weight_version"])

    @contextlib.contextmanager
    def _serving(self, policy_version: int) -> Iterator[None]:
        """It makes no collective call, so generation can run in a thread of its own."""
        if self._unread:
            self._reload(policy_version)
            # The pod's other ranks wait for the one that reloads. If that fails, the attempt ends.
            while self._weights_dir is None and self._version() != str(policy_version):
                time.sleep(_RELOAD_PAUSE_SECONDS)
        self._check_version(policy_version)
        yield
        self._check_version(policy_version)

    def generate(self, requests: Sequence[Request], policy_version: int, on_done: OnDone) -> list[Rollout]:
        with self._serving(policy_version):
            return asyncio.run(self._generate(requests, policy_version, on_done))

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[RemoteSampler]:
        slots = self._slots()

        async def complete(request: Request) -> Rollout:
            async with slots, self._session() as session:
                return await self._complete(session, request, policy_version)

        async def follow() -> None:
            async with self._session() as session:
                await self._follow(session, asyncio.Future(), sampler.moved)

        with self._serving(policy_version), contextlib.closing(BackgroundLoop()) as loop:
            sampler = RemoteSampler(loop, complete, self._on_progress)
            loop.start(follow())
            yield sampler

    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(_REQUESTS_AT_ONCE // self._spec.workers.processes_per_node)

    async def _complete(
        self, session: aiohttp.ClientSession, request: Request, policy_version: int
    ) -> Rollout:
        args = self._spec.trainer_args
        sampling, regex = (
            parameters(self._spec.rollout, self._stop_ids, request),
            args.vllm_structured_outputs_regex,
        )
        body = {
            **sampling,
            **({"structured_outputs": {"regex": regex}} if regex else {}),
            **(args.generation_kwargs or {}),
            **{name: sampling[name] for name in ("seed", "logprobs")},
            "prompt": list(request.prompt_ids),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = await self._send(session, "POST", "/v1/completions", body)
        return _rollout(request, reply["choices"][0], policy_version)

    def _check_version(self, expected: int) -> None:
        # The kubelet restarts a sidecar by itself, and it comes back with the starting model.
        if (found := self._version()) != str(expected):
            raise SidecarError(f"vLLM holds weights of version {found}, not {expected}: it has restarted.")

    async def _generate(
        self, requests: Sequence[Request], policy_version: int, on_done: OnDone
    ) -> list[Rollout]:
        slots = self._slots()

        async def complete(session: aiohttp.ClientSession, at: int) -> Rollout:
            async with slots:
                rollout = await self._complete(session, requests[at], policy_version)
            self._on_progress()
            on_done(at, rollout)
            return rollout

        async with self._session() as session:
            work = asyncio.gather(*(complete(session, at) for at in range(len(requests))))
            try:
                await self._follow(session, work, self._on_progress)
            finally:
                work.cancel()
                await asyncio.gather(work, return_exceptions=True)
        return work.result()

    async def _follow(
        self, session: aiohttp.ClientSession, work: "asyncio.Future[Any]", on_tokens: Callable[[], None]
    ) -> None:
        """A long completion is work while vLLM's count of tokens moves. A frozen vLLM still answers."""
        counted: list[str] = []
        while not (await asyncio.wait([work], timeout=_LOOK_SECONDS))[0]:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with session.get(f"{self._url}/metrics", timeout=_LOOK_TIMEOUT) as response:
                    lines = (await response.text()).splitlines()
                before, counted = counted, [line for line in lines if line.startswith(_TOKEN_COUNTERS)]
                if before and counted != before:
                    on_tokens()

    def _session(self) -> aiohttp.ClientSession:
        # The server drops idle connections after seconds, which would race with the next request.
        connector = aiohttp.TCPConnector(force_close=True, limit=0)
        return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=self._timeout))

    def _call(self, method: str, path: str, body: Json | None = None) -> Any:
        async def call() -> Any:
            async with self._session() as session:
                return await self._send(session, method, path, body)

        return asyncio.run(call())

    async def _send(self, session: aiohttp.ClientSession, method: str, path: str, body: Json | None) -> Any:
        try:
            async with session.request(method, self._url + path, json=body) as response:
                if response.ok:
                    return await response.json(content_type=None)
                problem = f"vLLM answered {path} with {response.status}: {(await response.text())[:1000]}"
        except TimeoutError:
            raise SidecarError(
                f"vLLM did not answer {path} in {self._timeout} s (spec.rollout.sidecar.timeoutSeconds)."
            ) from None
        except aiohttp.ClientError as error:
            raise SidecarError(f"vLLM did not answer {path}: {error}. See the log of the sidecar.") from None
        raise RunFailure("InvalidSpec", problem) if response.status == 400 else SidecarError(problem)


def _rollout(request: Request, choice: Json, policy_version: int) -> Rollout:
    was_cut, found = is_cut(choice["finish_reason"]), choice["logprobs"]
    return Rollout(
        request.prompt_ids,
        choice["token_ids"],
        [math.nan if value is None else value for value in found["token_logprobs"]],
        request.group,
        policy_version,
        is_cut=was_cut,
        entropy=mean_entropy(each.values() for each in found["top_logprobs"])
        if request.with_entropy
        else None,
    )
