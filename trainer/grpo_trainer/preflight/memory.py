"""An estimate of the memory that one GPU needs. docs/preflight.md explains each term."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Lora, Update
from grpo_trainer.preflight.shape import Shape, number_bytes, optimiser_bytes, quantity_bytes
from grpo_trainer.preflight.verdicts import GIB, passed, size, verdict, warning

ASSUMED_GPU_BYTES = 80 * GIB
# TRL never holds all the logits: it projects this many tokens onto this much of the vocabulary at a time.
TILE_TOKENS, TILE_WORDS = 4096, 32768
_RUNTIME_BYTES = 2 * GIB  # the CUDA context, NCCL's buffers and fragmentation
_ZERO_BUFFER_PARAMETERS = 10**9  # ZeRO-2's two buckets, or what ZeRO-3 keeps gathered


@dataclass(frozen=True)
class Estimate:
    """Holds the bytes that one trainer process needs, by their use."""

    certain: dict[str, float]
    """What follows from the number of parameters alone."""
    likely: dict[str, float]

    @property
    def least(self) -> float:
        return sum(self.certain.values())

    @property
    def total(self) -> float:
        return self.least + sum(self.likely.values())

    def __str__(self) -> str:
        parts = (self.certain | self.likely).items()
        shown = ", ".join(f"{name} {count / GIB:.1f}" for name, count in parts if count >= GIB / 20)
        return f"{size(self.total)} ({shown})" if shown else size(self.total)


def _loaded_bytes(spec: LanguageRunSpec) -> int:
    """Plain DDP loads float32, and computes under autocast."""
    return 4 if spec.training.sharding == "DDP" and spec.training.lora is None else number_bytes(spec)


def _state(spec: LanguageRunSpec, shape: Shape) -> dict[str, float]:
    training, ranks, trained = spec.training, spec.workers.world_size, shape.trained_parameters(spec)
    weights = shape.parameters * _loaded_bytes(spec) / (ranks if training.sharding == "ZeRO3" else 1)
    if training.offload == "OptimizerAndParameters":
        weights = 0.0
    if training.sharding == "DDP":
        gradients, optimiser = 4.0 * trained, float(optimiser_bytes(spec) * trained)
    else:
        own = trained / ranks if training.offload == "None" else 0.0
        gradients, optimiser = number_bytes(spec) * own, (4 + optimiser_bytes(spec)) * own
    # With adapters, the reference is the same model with them turned off.
    has_reference = isinstance(spec, GRPORunSpec) and spec.algorithm.beta > 0 and training.lora is None
    return {
        "weights": weights,
        "gradients": gradients,
        "optimiser": optimiser,
        "reference": weights if has_reference else 0.0,
    }


def _buffers(spec: LanguageRunSpec, shape: Shape) -> float:
    width, trained, ranks = number_bytes(spec), shape.trained_parameters(spec), spec.workers.world_size
    if spec.training.sharding == "DDP":
        cast_weights = width * shape.parameters if _loaded_bytes(spec) != width else 0
        gradient_buckets = 4 * trained if ranks > 1 else 0
        return cast_weights + gradient_buckets
    gathered = shape.parameters if spec.training.sharding == "ZeRO3" else trained
    float32_gradients = 4 * trained / ranks if spec.training.offload == "None" else 0.0
    return width * min(gathered, _ZERO_BUFFER_PARAMETERS) + float32_gradients


def _micro_batch_tokens(spec: LanguageRunSpec, length: int) -> int:
    if isinstance(spec, GRPORunSpec) and spec.update.packed:
        return max(spec.pass_tokens, length)
    return spec.training.per_device_batch_size * length


def _activations(spec: LanguageRunSpec, shape: Shape, length: int) -> float:
    width = number_bytes(spec)
    layer = width * (12 * shape.hidden + 4 * shape.intermediate)
    if spec.model.attention == "eager":
        layer += (4 + width) * shape.heads * length
    per_token = shape.layers * layer
    if spec.training.gradient_checkpointing:  # each layer's input, and one layer with its gradients
        per_token = min(per_token, shape.layers * shape.hidden * _loaded_bytes(spec) + 2 * layer)
    return _micro_batch_tokens(spec, length) * per_token


def _logits(spec: LanguageRunSpec, shape: Shape, length: int) -> float:
    width, tokens = number_bytes(spec), _micro_batch_tokens(spec, length)
    if isinstance(spec, SFTRunSpec) and spec.trainer_args.label_smoothing_factor:
        return (width + 8) * tokens * shape.vocabulary
    head_gradient = (4 + width) * shape.vocabulary * shape.hidden if spec.training.lora is None else 0
    return width * min(tokens, TILE_TOKENS) * TILE_WORDS + 4 * tokens * shape.hidden + head_gradient


def _cache_per_token(spec: LanguageRunSpec, shape: Shape) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_size * number_bytes(spec)


def _vllm_share(spec: GRPORunSpec) -> float:
    return spec.rollout.gpu_memory_utilization or (0.3 if spec.engine == "Colocated" else 0.9)


def estimate(spec: LanguageRunSpec, shape: Shape, length: int, gpu_bytes: int) -> Estimate:
    """Estimates the memory of one trainer process, whose sequences all have `length` tokens."""
    certain = _state(spec, shape)
    updating = {"activations": _activations(spec, shape, length), "logits": _logits(spec, shape, length)}
    generating: dict[str, float] = {}
    if isinstance(spec, GRPORunSpec) and spec.engine == "Transformers":
        sequences = spec.batch_size // spec.workers.world_size
        sequences = min(sequences, spec.episodes.max_concurrent) if spec.has_episodes else sequences
        gathers = spec.training.sharding == "ZeRO3"
        generating["KV cache"] = sequences * length * _cache_per_token(spec, shape)
        generating["gathered weights"] = shape.parameters * number_bytes(spec) if gathers else 0
    elif isinstance(spec, GRPORunSpec) and spec.engine == "Colocated" and spec.workers.gpus:
        vllm_bytes = _vllm_share(spec) * gpu_bytes
        if spec.trainer_args.vllm_enable_sleep_mode:
            generating["vLLM"] = vllm_bytes
        else:
            certain["vLLM"] = vllm_bytes
    # Generation and the backward pass never overlap.
    peak = max(updating, generating, key=lambda parts: sum(parts.values()))
    runtime = _RUNTIME_BYTES if spec.workers.gpus else 0
    return Estimate(certain, peak | {"buffers": _buffers(spec, shape) + runtime})


def _remedies(spec: LanguageRunSpec) -> Iterator[dict[str, Any]]:
    """Changes to spec.training that build on each other, those that alter the learning least first."""
    training = spec.training
    changes: dict[str, Any] = {}
    if not training.gradient_checkpointing:
        changes = changes | {"gradient_checkpointing": True}
        yield changes
    if training.sharding != "ZeRO3" and spec.workers.world_size > 1:
        changes = changes | {"sharding": "ZeRO3"}
        yield changes
    batch, micro_batches = training.per_device_batch_size, training.gradient_accumulation_steps
    smaller = [
        {"per_device_batch_size": n, "gradient_accumulation_steps": micro_batches * batch // n}
        for n in range(batch - 1, 0, -1)
        if batch % n == 0
    ]
    yield from (changes | each for each in smaller)
    further: list[dict[str, Any]] = []
    if training.offload == "None" and spec.workers.gpus:
        further.append({"sharding": "ZeRO3", "offload": "Optimizer"})
    if training.lora is None:
        further.append({"lora": Lora()})
    for more in further:
        yield from (changes | more | each for each in [{}, *smaller])


def advice(spec: LanguageRunSpec, shape: Shape, length: int, room: int) -> str:
    """Names the mildest change to the spec with which a trainer fits in `room` bytes."""
    if isinstance(spec, GRPORunSpec) and spec.update.packed and spec.pass_tokens > length:
        least = spec.model_copy(update={"update": Update(max_tokens=length)})
        if (total := estimate(least, shape, length, room).total) <= room:
            return f"With spec.update.maxTokens at {length} it needs {size(total)}."
    for changes in _remedies(spec):
        training = spec.training.model_copy(update=changes)
        total = estimate(spec.model_copy(update={"training": training}), shape, length, room).total
        if total <= room:
            before = spec.training.to_json()
            settings = ", ".join(
                f"{name}: {'{rank: 16}' if name == 'lora' else 'true' if value is True else value}"
                for name, value in training.to_json().items()
                if value != before.get(name)
            )
            return f"With {{{settings}}} in spec.training it needs {size(total)}."
    return "Use more GPUs with ZeRO3, shorter sequences or a smaller model."


def _check_trainer(spec: LanguageRunSpec, shape: Shape, length: int, room: int, against: str) -> Check:
    needed = estimate(spec, shape, length, room)
    summary = f"Each trainer GPU needs about {needed}, {against}."
    if needed.total <= room:
        return passed("memory", summary)
    # Options for loading, such as quantisation, can make the weights smaller than they are counted here.
    is_plain = not getattr(getattr(spec, "trainer_args", None), "model_init_kwargs", None)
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
    parallel, room = spec.rollout.tensor_parallel, _vllm_share(spec) * gpu_bytes
    weights = shape.parameters * number_bytes(spec) / parallel
    sequence = spec.max_sequence_tokens * _cache_per_token(spec, shape) / min(parallel, shape.kv_heads)
    sequences = int(max(0, room - weights - _RUNTIME_BYTES) // sequence)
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
    needed, resources = estimate(spec, shape, length, 0), spec.workers.resources
    summary = f"The trainer's tensors need about {needed}."
    if (
        resources
        and "memory" in resources.limits
        and needed.total > (room := quantity_bytes(resources.limits["memory"]))
    ):
        limit = f"spec.workers.resources allows {size(room)}."
        return warning("memory", "OutOfMemory", f"{summary} {limit} {advice(spec, shape, length, room)}")
    return passed("memory", summary)


def check_memory(spec: LanguageRunSpec, shape: Shape, length: int) -> list[Check]:
    if spec.workers.gpus:
        room, against = _gpu(spec.preflight.gpu_memory, "spec.preflight.gpuMemory")
        found = [_check_trainer(spec, shape, length, room, against)]
    else:
        found = [_check_cpu(spec, shape, length)]
    if isinstance(spec, GRPORunSpec) and spec.engine != "Transformers" and spec.total_gpus:
        found.append(_check_vllm(spec, shape))
    return found
