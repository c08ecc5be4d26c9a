"""An estimate of one rank's peak memory. docs/reference/preflight.md explains each term."""

import math
from dataclasses import dataclass

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.preflight.shape import Shape, is_target, number_bytes, optimiser_bytes
from grpo_trainer.preflight.verdicts import GIB, size

# TRL never holds all the logits: it projects this many tokens onto this much of the vocabulary at a time.
TILE_TOKENS, TILE_WORDS = 4096, 32768
_CPU_TILE = 1024
RUNTIME_BYTES = 2 * GIB  # the CUDA context, NCCL's buffers and fragmentation
_ZERO_BUFFER_PARAMETERS = 10**9  # ZeRO-2's two buckets, or what ZeRO-3 keeps gathered

Parts = dict[str, float]


@dataclass(frozen=True)
class Estimate:
    """Holds the bytes that one trainer process needs, by their use."""

    certain: Parts
    """What follows from the number of parameters alone."""
    likely: Parts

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
    """DDP and FSDP2 load what they train in float32."""
    return number_bytes(spec) if spec.training.uses_deepspeed or spec.training.lora else 4


def _shards(spec: LanguageRunSpec) -> int:
    """The ranks that share one copy of the optimiser's state."""
    if spec.training.sharding == "DDP":
        return 1
    return spec.workers.world_size // spec.training.replicas_on(spec.workers.nodes)


def _state(spec: LanguageRunSpec, shape: Shape) -> Parts:
    """What a rank holds all the time, on its device or offloaded."""
    training, width = spec.training, number_bytes(spec)
    held = shape.parameters / (_shards(spec) if training.shards_weights else 1)
    trained = shape.trained_parameters(spec) / _shards(spec)
    weights = held * _loaded_bytes(spec)
    reference = 0.0
    # With adapters, the reference is the same model with them turned off.
    if isinstance(spec, GRPORunSpec) and spec.algorithm.beta > 0 and training.lora is None:
        is_narrowed = training.sharding == "FSDP2" and not spec.trainer_args.sync_ref_model
        reference = held * width if is_narrowed else weights
    if training.uses_deepspeed:  # its float32 weights count as the optimiser's
        gradients, optimiser = width * trained, (4 + optimiser_bytes(spec)) * trained
    else:
        gradients, optimiser = 4 * trained, optimiser_bytes(spec) * trained
        weights += 4 * trained if training.lora else 0
    return {"weights": weights, "gradients": gradients, "optimiser": optimiser, "reference": reference}


def _offloaded(spec: LanguageRunSpec, shape: Shape) -> Parts:
    state, offload = _state(spec, shape), spec.training.offload if spec.workers.gpus else "None"
    names = {"None": [], "Optimizer": ["gradients", "optimiser"]}.get(offload, list(state))
    return {name: state[name] for name in names}


def offloaded_bytes(spec: LanguageRunSpec, shape: Shape) -> float:
    """What the ranks of one pod keep in its memory in place of their GPUs'."""
    return spec.workers.gpus * sum(_offloaded(spec, shape).values())


def _lasting_buffers(spec: LanguageRunSpec, shape: Shape) -> float:
    width, trained, ranks = number_bytes(spec), shape.trained_parameters(spec), spec.workers.world_size
    if spec.training.sharding == "FSDP2":
        return 0.0
    if spec.training.sharding == "DDP":
        cast_weights = width * shape.parameters if _loaded_bytes(spec) != width else 0
        gradient_buckets = 4 * trained if ranks > 1 else 0
        return cast_weights + gradient_buckets
    float32_gradients = 4 * trained / ranks if spec.training.offload == "None" else 0.0
    if spec.training.sharding == "ZeRO3":  # it has let go of the gathered weights by the time that it steps
        return max(width * min(shape.parameters, _ZERO_BUFFER_PARAMETERS), float32_gradients)
    return width * min(trained, _ZERO_BUFFER_PARAMETERS) + float32_gradients


def _pass_tokens(spec: LanguageRunSpec, length: int) -> int:
    """The tokens of a pass that one rank holds."""
    sharing = spec.training.context_parallel
    if isinstance(spec, GRPORunSpec) and spec.packs_updates:
        return max(spec.pass_tokens, math.ceil(length / sharing))
    return math.ceil(spec.training.per_device_batch_size * length / sharing)


def _layer_bytes(spec: LanguageRunSpec, shape: Shape, length: int) -> float:
    """What the largest kind of layer keeps of each token for the backward pass."""
    width, hidden = number_bytes(spec), shape.hidden
    queries = shape.heads * shape.head_size
    keys = max(shape.kv_heads, spec.training.context_parallel) * shape.head_size
    attention = (4 + 4 * width) * queries + (4 + 3 * width) * keys
    if spec.model.attention == "eager":
        attention += (4 + width) * shape.heads * length
    if linear := shape.linear_attention:  # Transformers' own rule works in float32, on chunks of 64 tokens
        per_head = (40 + 15 * width) * linear.head_size + linear.head_size**2 // 16 + 1344
        attention = max(attention, linear.heads * per_head)
    if spec.training.context_parallel > 1:  # what is sent and received
        attention += 2 * width * (queries + 2 * keys)
    norms, feed_forward = 2 * (4 + 2 * width) * hidden, 4 * width * shape.intermediate
    return norms + attention + feed_forward + 2 * width * hidden * shape.chosen_experts


def _layer_parameters(shape: Shape) -> float:
    return shape.largest_layer or shape.parameters / shape.layers


def _moments(spec: LanguageRunSpec, shape: Shape, length: int) -> list[Parts]:
    """What comes on top of the state as a backward pass goes through the head, a layer and the embedding."""
    training, width, tokens = spec.training, number_bytes(spec), _pass_tokens(spec, length)
    layer, head = _layer_parameters(shape), shape.vocabulary * shape.hidden
    one_layer = tokens * _layer_bytes(spec, shape, length)
    if training.lora and any(is_target(name, training.lora) for name in shape.expert_adapters):
        one_layer += width * layer  # PEFT adds their adapters to a copy of the experts
    if (
        training.gradient_checkpointing
    ):  # each layer's input is kept, and one layer with some of its gradients
        stream = _loaded_bytes(spec) if training.sharding == "DDP" else width
        kept, working = float(tokens * shape.layers * shape.hidden * stream), 1.25 * one_layer
    else:
        kept, working = shape.layers * one_layer, 0.25 * one_layer
    kept += tokens * shape.layers * shape.experts * (4 + width)  # the routers' logits
    rows, columns = (TILE_TOKENS, TILE_WORDS) if spec.workers.gpus else (_CPU_TILE, _CPU_TILE)
    trains_all = training.lora is None
    logits = width * min(tokens, rows) * columns + (12 + 3 * width) * tokens * shape.hidden
    logits += (4 + width) * head * trains_all
    at_head: Parts = {"activations": kept, "logits": logits}
    at_layer: Parts = {"activations": kept + working}
    at_embedding: Parts = {}
    if training.sharding == "FSDP2":
        # A gradient is whole until it is reduced, from a float32 copy. gloo makes one more.
        gradient = (width + (4 if spec.workers.gpus else 8)) * trains_all
        at_head["gathered weights"] = width * (head + layer)
        at_layer["gathered weights"] = width * head * (1 + trains_all) + (2 * width + gradient) * layer
        matrices = width * (2 + trains_all)  # the head, its gradient, and the embedding or a second gradient
        at_embedding["gathered weights"] = head * (
            max(matrices, gradient) if shape.is_tied else matrices + gradient
        )
    return [at_head, at_layer, at_embedding]


def cache_per_token(spec: LanguageRunSpec, shape: Shape) -> int:
    layers = shape.layers - (shape.linear_attention.layers if shape.linear_attention else 0)
    return 2 * max(layers, 1) * shape.kv_heads * shape.head_size * number_bytes(spec)


def vllm_share(spec: GRPORunSpec) -> float:
    return spec.rollout.gpu_memory_utilization or (0.3 if spec.engine == "Colocated" else 0.9)


def estimate(spec: LanguageRunSpec, shape: Shape, length: int, gpu_bytes: int) -> Estimate:
    """Estimates the memory of one trainer process, whose sequences all have `length` tokens."""
    certain = _state(spec, shape) | dict.fromkeys(_offloaded(spec, shape), 0.0)
    generating: Parts = {}
    if isinstance(spec, GRPORunSpec) and spec.engine == "Transformers":
        sequences = spec.batch_size // spec.workers.world_size
        sequences = min(sequences, spec.episodes.max_concurrent) if spec.has_episodes else sequences
        generating["KV cache"] = sequences * length * cache_per_token(spec, shape)
        generating["gathered weights"] = shape.parameters * number_bytes(spec) * spec.training.shards_weights
    elif isinstance(spec, GRPORunSpec) and spec.engine == "Colocated" and spec.workers.gpus:
        vllm_bytes = vllm_share(spec) * gpu_bytes
        if spec.trainer_args.vllm_enable_sleep_mode:
            generating["vLLM"] = vllm_bytes
        else:
            certain["vLLM"] = vllm_bytes
    # Generation and the backward pass never overlap.
    peak = max([*_moments(spec, shape, length), generating], key=lambda parts: sum(parts.values()))
    runtime = RUNTIME_BYTES if spec.workers.gpus else 0
    return Estimate(certain, peak | {"buffers": _lasting_buffers(spec, shape) + runtime})
