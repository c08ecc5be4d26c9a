"""The Sidecar engine, which samples from the vLLM server in this rank's own pod."""

import asyncio
import contextlib
import logging
import math
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from grpo_api.base import Json
from grpo_api.contract import ADAPTERS_FILE
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure, SidecarError
from grpo_trainer.core.rollout import Request, Rollout, mean_entropy
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.policy import Policy
from grpo_trainer.sampling.remote import RemoteSampler
from grpo_trainer.sampling.sidecar_client import SidecarClient
from grpo_trainer.sampling.vllm_parameters import is_cut, request_parameters, user_parameters
from grpo_trainer.storage.weights import can_send_adapters, size_in_bytes, write_adapters, write_weights

logger = logging.getLogger(__name__)

# A request is one completion, so that it can be graded as soon as it ends; vLLM's prefix cache reads a
# group's prompt once. This many from each pod keep vLLM's batch full, within a limit of 1,024 open files.
_REQUESTS_AT_ONCE = 768
_METRICS_EVERY_SECONDS = 1
_RELOAD_PAUSE_SECONDS = 0.1


class SidecarEngine:
    """Samples through vLLM's HTTP server. One rank in each pod gets `weights_dir`, and loads its weights."""

    is_in_lockstep = False

    def __init__(
        self,
        spec: GRPORunSpec,
        policy: Policy,
        ranks: Ranks,
        on_token: Callable[[], None],
        *,
        port: int,
        weights_dir: Path | None,
    ) -> None:
        self._spec, self._model, self._ranks, self._on_token = spec, policy.model, ranks, on_token
        self._client = SidecarClient(port, spec.rollout.sidecar.timeout_seconds)
        self._weights_dir = weights_dir
        self._dtype = getattr(torch, spec.dtype)
        self._stop_ids = policy.stop_ids
        # An image of the sidecar's own may lack the worker extension.
        self._sends_adapters = spec.rollout.sidecar.image is None and can_send_adapters(policy.model)
        self._has_base = False
        self._pending_reload: str | None = None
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
        deadline = time.monotonic() + self._spec.rollout.sidecar.timeout_seconds
        while True:
            try:
                self._client.call("GET", "/health")
                return
            except SidecarError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def _write(self) -> str:
        """Writes the weights to the volume, and returns the method of vLLM's workers that reads it."""
        if not self._sends_adapters:
            write_weights(self._model, self._dtype, self._weights_dir)
            return "reload_weights"
        if not self._has_base:  # the frozen weights stay on the volume
            write_weights(self._model, self._dtype, self._weights_dir, with_adapters=False)
            self._has_base = True
        write_adapters(self._model, self._weights_dir and self._weights_dir / ADAPTERS_FILE)
        return "reload_weights_with_adapters"

    def take_metrics(self) -> dict[str, float]:
        return {}

    def sync(self, policy_version: int) -> None:
        self._pending_reload = self._write()
        if not self._spec.rollout.overlap:  # otherwise the next generation does it, off the trainer's path
            self._reload(policy_version)
        self._ranks.wait()

    def _reload(self, policy_version: int) -> None:
        method, self._pending_reload = self._pending_reload, None
        if self._weights_dir is None:
            return
        path = {"weights_path": str(self._weights_dir)}
        self._client.call("POST", "/collective_rpc", {"method": method, "kwargs": path})
        if self._spec.sidecar_gpus == 0:
            self._client.call("POST", "/collective_rpc", {"method": "repack_for_cpu"})
        if not self._client.call("POST", "/reset_prefix_cache")["success"]:
            raise SidecarError("vLLM kept its prefix cache, which the old weights computed.")
        self._client.call("POST", "/update_weight_version", {"new_version": str(policy_version)})
        if not self._sends_adapters:
            for file in self._weights_dir.iterdir():
                file.unlink()

    def _version(self) -> str:
        return str(self._client.call("GET", "/weight_info")["weight_version"])

    def _check_version(self, expected: int) -> None:
        # The kubelet restarts a sidecar by itself, and it comes back with the starting model.
        if (found := self._version()) != str(expected):
            raise SidecarError(f"vLLM holds weights of version {found}, not {expected}: it has restarted.")

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[RemoteSampler]:
        """Serves requests with no collective call, so it can run in a thread of its own."""
        if self._pending_reload:
            self._reload(policy_version)
            # The pod's other ranks wait for the one that reloads. If that fails, the attempt ends.
            while self._weights_dir is None and self._version() != str(policy_version):
                time.sleep(_RELOAD_PAUSE_SECONDS)
        self._check_version(policy_version)
        slots = asyncio.Semaphore(_REQUESTS_AT_ONCE // self._spec.workers.processes_per_node)

        async def complete(request: Request) -> Rollout:
            async with slots:
                return await self._complete(request, policy_version)

        with contextlib.closing(RemoteSampler(self._client.loop, complete, self._on_token)) as sampler:
            watching = self._client.loop.start(self._watch_tokens(sampler.note_progress))
            try:
                yield sampler
            finally:
                watching.cancel()
        self._check_version(policy_version)

    async def _complete(self, request: Request, policy_version: int) -> Rollout:
        body = {
            **request_parameters(request, self._spec.rollout, self._stop_ids, user_parameters(self._spec)),
            "prompt": list(request.prompt_ids),
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        reply = await self._client.send("POST", "/v1/completions", body)
        return _rollout(request, reply["choices"][0], policy_version)

    async def _watch_tokens(self, on_progress: Callable[[], None]) -> None:
        """Reports progress while vLLM's count of tokens moves. A frozen vLLM still answers."""
        before: list[str] = []
        while True:
            await asyncio.sleep(_METRICS_EVERY_SECONDS)
            if counters := await self._client.token_counters():
                if before and counters != before:
                    on_progress()
                before = counters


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
