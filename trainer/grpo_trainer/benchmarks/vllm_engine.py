"""Generates with vLLM's offline engine."""

import contextlib
import os
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from grpo_trainer.benchmarks.engine import Reply, Request, Setup

# vLLM takes these only from the environment. The user's own values win.
_VARIABLES = {
    # This process has threads and may have touched CUDA, and a fork survives neither.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


def generate(setup: Setup, requests: Sequence[Request]) -> Generator[Reply, None, None]:
    """Steps the engine itself, since `LLM.generate` returns nothing until its last request has ended."""
    with started(setup, max(len(request.prompt_ids) + request.max_tokens for request in requests)) as engine:
        _submit(engine, setup, requests)
        while engine.has_unfinished_requests():
            for output in engine.step():
                if not output.finished:
                    continue
                [sequence] = output.outputs
                if sequence.finish_reason not in ("stop", "length"):
                    raise RuntimeError(f"vLLM ended a completion with {sequence.finish_reason!r}")
                yield Reply(output.request_id, list(sequence.token_ids))


@contextlib.contextmanager
def started(setup: Setup, max_model_len: int) -> Iterator[Any]:
    for name, value in _VARIABLES.items():
        os.environ.setdefault(name, value)
    from vllm import LLM
    from vllm.platforms import current_platform

    on_cpu = {"enforce_eager": True, "max_num_seqs": 32}
    engine = LLM(
        model=str(setup.folder),
        dtype=setup.dtype,
        trust_remote_code=setup.trust_remote_code,
        tensor_parallel_size=setup.tensor_parallel,
        max_model_len=max_model_len,
        # Not the model's generation_config.json, which would cap or change the sampling in silence.
        generation_config="vllm",
        logprobs_mode="processed_logprobs",
        **(on_cpu if current_platform.is_cpu() else {"gpu_memory_utilization": 0.8}),
    ).llm_engine
    try:
        yield engine
    finally:
        # Frees the GPUs for the next benchmark of this process.
        engine.engine_core.shutdown()


def _submit(engine: Any, setup: Setup, requests: Sequence[Request]) -> None:
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    for request in requests:
        sampling = SamplingParams(
            temperature=setup.temperature,
            top_p=setup.top_p,
            top_k=setup.top_k,
            max_tokens=request.max_tokens,
            seed=request.seed,
            stop_token_ids=list(setup.stop_ids),
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        engine.add_request(request.key, tokens_input(list(request.prompt_ids)), sampling)
