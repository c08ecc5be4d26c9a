"""The Colocated engine: vLLM in the learner's process, taking turns with it on its devices."""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from grpo_api.base import Json
from grpo_api.logprobs import logprobs_mode
from grpo_api.spec import GRPORunSpec
from grpo_trainer import compat
from grpo_trainer.core.rollout import Request
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.stopping import RandomState
from grpo_trainer.sampling.local import LocalSampler
from grpo_trainer.sampling.policy import Policy, undone_if_abandoned
from grpo_trainer.sampling.shared_steps import SharedSteps
from grpo_trainer.sampling.vllm_cpu import CPU_VARIABLES, repack_experts
from grpo_trainer.sampling.vllm_parameters import user_parameters
from grpo_trainer.sampling.vllm_steps import VllmSteps
from grpo_trainer.storage.weights import as_stored, on_device

# vLLM sizes its cache by a trial pass of this many tokens. Its default leaves little beside a learner.
_TOKENS_IN_A_PASS = 4096
_GPU_MEMORY_SHARE = 0.3
_SLEEP_WITHOUT_WEIGHTS = 2


def llm_options(spec: GRPORunSpec, rank: int) -> Json:
    """Gives the arguments of vLLM's `LLM`, but for the model."""
    shared_by = spec.rollout.tensor_parallel
    answers = spec.batch_size // spec.workers.world_size * shared_by
    options: Json = {
        "dtype": spec.dtype,
        "trust_remote_code": spec.model.trust_remote_code,
        "model_impl": spec.trainer_args.vllm_model_impl or "vllm",
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": shared_by,
        "seed": rank // shared_by,  # vLLM wants one seed on the ranks that share it
        "gpu_memory_utilization": spec.rollout.gpu_memory_utilization or _GPU_MEMORY_SHARE,
        "enable_sleep_mode": bool(spec.trainer_args.vllm_enable_sleep_mode),
        "max_model_len": spec.max_sequence_tokens,
        "max_num_seqs": min(
            spec.episodes.max_concurrent if spec.has_episodes else answers, _TOKENS_IN_A_PASS
        ),
        "max_num_batched_tokens": _TOKENS_IN_A_PASS,
        "logprobs_mode": logprobs_mode(spec),
    }
    if not spec.workers.gpus:
        # For a prompt that it reads in chunks, vLLM rewinds the request's generator, as only a GPU's can.
        options["enable_chunked_prefill"] = False
        options["max_num_batched_tokens"] = max(_TOKENS_IN_A_PASS, spec.max_sequence_tokens)
    return options


def _start_llm(spec: GRPORunSpec, policy: Policy, rank: int) -> Any:
    """Starts vLLM, which finds the other ranks by the variables that torchrun has set."""
    if not spec.workers.gpus:
        for name, value in CPU_VARIABLES.items():
            os.environ.setdefault(name, value)
        compat.keep_vllm_cpu_weights_unpacked()
    from vllm import LLM

    random_state = RandomState.capture()  # vLLM seeds the global generators
    llm = LLM(model=str(policy.folder), **llm_options(spec, rank))
    random_state.restore()
    return llm


class ColocatedEngine:
    def __init__(self, spec: GRPORunSpec, policy: Policy, ranks: Ranks, on_token: Callable[[], None]) -> None:
        self._spec, self._policy, self._ranks, self._on_token = spec, policy, ranks, on_token
        self.is_in_lockstep = spec.rollout.tensor_parallel > 1
        self._sleeps = bool(spec.trainer_args.vllm_enable_sleep_mode)
        self._has_dropped_weights = False
        self._llm = _start_llm(spec, policy, ranks.rank)
        self._steps(0).sampling_params(Request([], group=0, seed=0))  # refuses bad generation_kwargs now
        self._sleep()
        ranks.wait()  # DeepSpeed can hang if a rank goes on while another still loads

    def take_metrics(self) -> dict[str, float]:
        return {}

    def sync(self, policy_version: int) -> None:
        """Sends one tensor at a time, with its adapters added to a copy.

        vLLM rearranges some weights for its kernels once they are loaded, such as those of experts.
        `load_weights` would write over them in the checkpoint's layout, while `reload_weights` does it again.
        """
        llm, model = self._llm, self._policy.model
        if self._has_dropped_weights:
            clear_device_cache()
            llm.wake_up(tags=["weights"])
            self._has_dropped_weights = False
        tensors = as_stored(model, on_device(model, getattr(torch, self._spec.dtype)))
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
        deque(tensors, maxlen=0)  # each rank takes part in every gather, whatever its vLLM has read
        if not self._spec.workers.gpus:
            llm.apply_model(repack_experts)
        llm.reset_prefix_cache()

    @contextlib.contextmanager
    def sampler(self, policy_version: int) -> Iterator[LocalSampler]:
        with undone_if_abandoned(self._awake(policy_version)):
            steps, shared = self._steps(policy_version), None
            if self.is_in_lockstep:
                self._drain_collectives()
                shared = SharedSteps(steps, self._ranks, self._spec.rollout.tensor_parallel, self._on_token)
            sampler = LocalSampler(shared or steps, self._on_token, for_episodes=self._spec.has_episodes)
            with contextlib.closing(sampler):
                yield sampler
            if shared:
                shared.finish()

    def _steps(self, policy_version: int) -> VllmSteps:
        spec = self._spec
        return VllmSteps(
            self._llm.llm_engine, spec.rollout, self._policy.stop_ids, policy_version, user_parameters(spec)
        )

    @contextlib.contextmanager
    def _awake(self, policy_version: int) -> Iterator[None]:
        if self._has_dropped_weights:
            self.sync(policy_version)
        if self._sleeps:
            self._llm.wake_up(tags=["kv_cache"])
        yield
        self._sleep()

    def _sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=_SLEEP_WITHOUT_WEIGHTS)
            self._has_dropped_weights = True

    def _drain_collectives(self) -> None:
        """Waits for NCCL to finish the learner's work. Without NVLink, vLLM's can otherwise hang."""
        if self._spec.workers.gpus:
            torch.distributed.barrier(device_ids=[torch.cuda.current_device()])
