"""Holds the memory that the trainer and vLLM need against what they will have."""

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.preflight.footprint import (
    RUNTIME_BYTES,
    cache_per_token,
    estimate,
    offloaded_bytes,
    vllm_share,
)
from grpo_trainer.preflight.remedies import advice
from grpo_trainer.preflight.shape import Shape, number_bytes, pod_bytes, quantity_bytes
from grpo_trainer.preflight.verdicts import GIB, passed, size, verdict, warning

ASSUMED_GPU_BYTES = 80 * GIB


def _check_trainer(spec: LanguageRunSpec, shape: Shape, length: int, room: int, against: str) -> Check:
    needed = estimate(spec, shape, length, room)
    summary = f"Each trainer GPU needs about {needed}, {against}."
    if needed.total <= room:
        return passed("memory", summary)
    # Options for loading, such as quantisation, can make the weights smaller than they are counted here.
    is_plain = not spec.trainer_args.model_init_kwargs
    is_sure = spec.preflight.gpu_memory is not None and is_plain and needed.least > room
    message = f"{summary} {advice(spec, shape, length, room)}"
    return verdict("memory", "Error" if is_sure else "Warning", "OutOfMemory", message)


def _gpu(given: str | None, field: str, assumed: str | None = None) -> tuple[int, str]:
    """The bytes of one GPU, and the words that say how they are known."""
    room = quantity_bytes(known) if (known := given or assumed) else ASSUMED_GPU_BYTES
    return room, f"of {size(room)}" + ("" if given else f" (assumed; set {field})")


def _check_vllm(spec: GRPORunSpec, shape: Shape) -> Check:
    pool, of_trainer = spec.rollout.pool, spec.preflight.gpu_memory
    given = pool.gpu_memory if pool else of_trainer
    field = "spec.rollout.pool.gpuMemory" if pool else "spec.preflight.gpuMemory"
    gpu_bytes, against = _gpu(given, field, assumed=of_trainer)
    parallel, room = spec.rollout.tensor_parallel, vllm_share(spec) * gpu_bytes
    weights = shape.parameters * number_bytes(spec) / parallel
    sequence = spec.max_sequence_tokens * cache_per_token(spec, shape) / min(parallel, shape.kv_heads)
    sequences = int(max(0, room - weights - RUNTIME_BYTES) // sequence)
    summary = (
        f"On each GPU vLLM gets {size(room)} {against}. Weights take {size(weights)}, and the rest holds "
        f"the KV cache of about {sequences:,} sequences of {spec.max_sequence_tokens:,} tokens."
    )
    if sequences:
        return passed("memory", summary)
    is_sure = given is not None and not (pool or spec.rollout.sidecar).args and weights > room
    fix = "Raise spec.rollout.tensorParallel or gpuMemoryUtilization, or lower maxCompletionTokens."
    return verdict("memory", "Error" if is_sure else "Warning", "OutOfMemory", f"{summary} {fix}")


def _check_cpu(spec: LanguageRunSpec, shape: Shape, length: int) -> Check:
    needed = estimate(spec, shape, length, 0)
    summary = f"The trainer's tensors need about {needed}."
    if (room := pod_bytes(spec)) and needed.total > room:
        limit = f"spec.workers.resources allows {size(room)}."
        return warning("memory", "OutOfMemory", f"{summary} {limit} {advice(spec, shape, length, room)}")
    return passed("memory", summary)


def _check_offload(spec: LanguageRunSpec, needed: float) -> Check:
    summary = f"What is offloaded takes {size(needed)} of each pod's memory."
    if (room := pod_bytes(spec)) and needed > room:
        fix = f"spec.workers.resources allows {size(room)}. Raise that, or use more nodes."
        return warning("memory", "OutOfMemory", f"{summary} {fix}")
    return passed("memory", summary)


def check_memory(spec: LanguageRunSpec, shape: Shape, length: int) -> list[Check]:
    if spec.workers.gpus:
        room, against = _gpu(spec.preflight.gpu_memory, "spec.preflight.gpuMemory")
        found = [_check_trainer(spec, shape, length, room, against)]
        if offloaded := offloaded_bytes(spec, shape):
            found.append(_check_offload(spec, offloaded))
    else:
        found = [_check_cpu(spec, shape, length)]
    if isinstance(spec, GRPORunSpec) and spec.engine != "Transformers" and spec.total_gpus:
        found.append(_check_vllm(spec, shape))
    return found
