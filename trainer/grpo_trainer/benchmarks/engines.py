"""Loads the model under test into one of training's samplers, and gets completions from it.

torch and vLLM are imported only as a model loads, since grading a file of completions needs neither.
"""

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from grpo_api.base import Json
from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.benchmarks.parallel import started_copies
from grpo_trainer.benchmarks.subject import Setup
from grpo_trainer.core.rollout import Request, Rollout, Sampler
from grpo_trainer.sampling.local import LocalSampler, Steps
from grpo_trainer.sampling.vllm_cpu import CPU_VARIABLES
from grpo_trainer.sampling.vllm_steps import VllmSteps

_MAX_BATCH = 32
_CACHE_BYTES = 1 << 30
_FLOAT32_BYTES = 4
# Attention over a prompt needs far more memory than its keys and values do.
_PROMPT_TOKENS_AT_ONCE = 4096

# vLLM takes these only from the environment. The user's own values win.
_VLLM_VARIABLES = {
    # This process has threads and may have touched CUDA, and a fork survives neither.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_NO_USAGE_STATS": "1",
    **CPU_VARIABLES,
}

_Decode = Callable[[Sequence[int]], str]


def _transformers_steps(setup: Setup, text: _Decode, *, for_episodes: bool) -> Steps:
    from transformers import AutoModelForCausalLM, GenerationConfig

    from grpo_trainer.sampling.generate_steps import GenerateSteps, generation_config
    from grpo_trainer.sampling.in_process import needs_generate
    from grpo_trainer.sampling.model_steps import ModelSteps

    model = AutoModelForCausalLM.from_pretrained(
        setup.folder, dtype=setup.dtype, trust_remote_code=setup.trust_remote_code
    ).eval()
    if for_episodes or not needs_generate(model):
        return ModelSteps(model, setup.sampling, setup.stop_ids, text, 0, for_episodes=for_episodes)
    model.generation_config = GenerationConfig()  # or the model's own would fill in what ours leaves unset
    config = generation_config(setup.sampling, setup.stop_ids, setup.tokenizer.pad_token_id, {})
    return GenerateSteps(model, config, setup.stop_ids, 0, on_token=lambda: None)


def _vllm_options(setup: Setup, max_sequence_tokens: int) -> Json:
    return {
        "model": str(setup.folder),
        "dtype": setup.dtype,
        "trust_remote_code": setup.trust_remote_code,
        "tensor_parallel_size": setup.tensor_parallel,
        "max_model_len": max_sequence_tokens,
        # Not the model's generation_config.json, which would cap or change the sampling in silence.
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
    }


@contextlib.contextmanager
def _vllm_steps(
    options: Json, sampling: Sampling, stop_ids: Collection[int], *, with_logprobs: bool
) -> Iterator[Steps]:
    """Starts one copy of the model. It takes plain data, since it may run in a process of its own."""
    for name, value in _VLLM_VARIABLES.items():
        os.environ.setdefault(name, value)
    from vllm import LLM
    from vllm.platforms import current_platform

    on_cpu = {"enforce_eager": True, "max_num_seqs": _MAX_BATCH, "enable_chunked_prefill": False}
    for_device = on_cpu if current_platform.is_cpu() else {"gpu_memory_utilization": 0.8}
    engine = LLM(**options, **for_device).llm_engine
    try:
        yield VllmSteps(engine, sampling, stop_ids, 0, with_logprobs=with_logprobs)
    finally:
        # Frees the GPUs for the next benchmark of this process.
        engine.engine_core.shutdown()


@contextlib.contextmanager
def started_sampler(
    setup: Setup, text: _Decode, *, max_sequence_tokens: int, groups: int, for_episodes: bool
) -> Iterator[Sampler]:
    """Loads the model, in as many copies as there are GPUs for and `groups` of requests to keep busy."""
    options = _vllm_options(setup, max_sequence_tokens)
    start_vllm = partial(_vllm_steps, options, setup.sampling, setup.stop_ids, with_logprobs=for_episodes)
    with contextlib.ExitStack() as stack:
        if setup.engine == "transformers":
            steps = _transformers_steps(setup, text, for_episodes=for_episodes)
        elif len(setup.copies) > 1:
            steps = stack.enter_context(started_copies(start_vllm, setup.copies[:groups]))
        else:
            steps = stack.enter_context(start_vllm())
        yield stack.enter_context(contextlib.closing(LocalSampler(steps, for_episodes=for_episodes)))


def _cache_bytes_per_token(config: Any) -> int:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    cached_heads = getattr(config, "num_key_value_heads", None) or heads
    return int(2 * config.num_hidden_layers * cached_heads * head_size * _FLOAT32_BYTES)


def _batches_for_cpu(requests: Sequence[Request], cache_tokens: int) -> Iterator[list[Request]]:
    """Puts prompts of like length together, as many as fit even if every completion runs to its limit."""
    batch: list[Request] = []
    for request in sorted(requests, key=lambda request: (len(request.prompt_ids), tuple(request.prompt_ids))):
        grown, width = [*batch, request], len(request.prompt_ids)
        prompts = {tuple(each.prompt_ids) for each in grown}
        fits = (
            len(grown) <= _MAX_BATCH
            and len(grown) * (width + max(each.max_tokens or 0 for each in grown)) <= cache_tokens
            and len(prompts) * width <= max(_PROMPT_TOKENS_AT_ONCE, width)
        )
        if batch and not fits:
            yield batch
            grown = [request]
        batch = grown
    if batch:
        yield batch


def complete(setup: Setup, requests: Sequence[Request]) -> Generator[Rollout, None, None]:
    """Yields the rollout of each request as soon as it has ended. Each has `max_tokens` and its own group."""
    batches = [list(requests)]  # vLLM sees to its own memory
    if setup.engine == "transformers":
        batches = list(_batches_for_cpu(requests, _CACHE_BYTES // _cache_bytes_per_token(setup.config)))
    longest = max(len(request.prompt_ids) + (request.max_tokens or 0) for request in requests)
    ended = deque[Future[Rollout]]()
    with started_sampler(
        setup, setup.tokenizer.decode, max_sequence_tokens=longest, groups=len(requests), for_episodes=False
    ) as sampler:
        for batch in batches:
            for request in batch:
                sampler.submit(request).add_done_callback(ended.append)
            while sampler.pump():
                while ended:
                    yield ended.popleft().result()
