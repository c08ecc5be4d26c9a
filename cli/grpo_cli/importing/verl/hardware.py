"""Shares out verl's GPUs, which all both train and generate, between the trainer and vLLM."""

import math

from grpo_cli.importing.launcher import Sharding, carry_sharding
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.correction import carry_correction
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, OPTIM_OVERRIDES, ROLLOUT

GPUS = "trainer.n_gpus_per_node"
_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
_SHARE, _SLEEPS = f"{ROLLOUT}.gpu_memory_utilization", f"{ROLLOUT}.free_cache_engine"
_ENGINE, _DTYPE, _STRATEGY = f"{ROLLOUT}.name", f"{ROLLOUT}.dtype", f"{ACTOR}.strategy"
_FSDP, _MEGATRON, _VEOMNI, _TITAN = _BACKENDS = [
    f"{ACTOR}.{name}" for name in ("fsdp_config", "megatron", "veomni", "torchtitan")
]
_MOVES = [f"{backend}.{state}_offload" for backend in _BACKENDS for state in ("param", "optimizer")]
_STEPS_ON_CPU = f"{OPTIM_OVERRIDES}.optimizer_cpu_offload"
_OFFLOADS = [*_MOVES, _STEPS_ON_CPU, f"{_FSDP}.offload_policy", f"{_VEOMNI}.enable_fsdp_offload"]
_SHARDS = [f"{_FSDP}.fsdp_size", f"{_VEOMNI}.fsdp_size"]
_CONTEXTS = [
    f"{ACTOR}.ulysses_sequence_parallel_size",
    f"{_FSDP}.ulysses_sequence_parallel_size",
    f"{_MEGATRON}.context_parallel_size",
    f"{_VEOMNI}.ulysses_parallel_size",
    f"{_TITAN}.context_parallel_size",
]
_PRECISIONS = [
    f"{_FSDP}.mixed_precision.param_dtype",
    f"{_FSDP}.dtype",
    f"{_MEGATRON}.dtype",
    f"{_TITAN}.dtype",
]
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DYNAMIC, _TOKENS = f"{ACTOR}.use_dynamic_bsz", f"{ACTOR}.ppo_max_token_len_per_gpu"


def _split(draft: ConfigDraft, total: int, key: str) -> tuple[int, int]:
    """GPUs of the trainer, and those of a sidecar, in each pod."""
    parallel, asked = draft.number(_PARALLEL), draft.options.gpus
    if parallel == 1 or (asked is None and total == 1):
        if parallel > 1 and draft.has(_PARALLEL):
            draft.note(Topic.DIFFERS, [_PARALLEL], "1, as there is one GPU")
        return asked or total, 0
    # The trainer needs a GPU too. A divisor of the size still divides the attention heads.
    room = parallel if asked else min(parallel, total - 1, 72)
    sidecar = parallel if room == parallel else max(n for n in range(1, room + 1) if parallel % n == 0)
    gpus = asked or total - sidecar
    text = f"a vLLM that spans GPUs cannot share them with the trainer, so a pod has {sidecar} for vLLM and "
    draft.note(Topic.DIFFERS, [_PARALLEL, *[key] * (not asked)], f"{text}{gpus} for the trainer")
    return gpus, sidecar


def _precision(draft: ConfigDraft) -> None:
    """One precision serves both here, so the trainer's holds over vLLM's."""
    dtypes = {
        key: _DTYPES.get(name, name) for key in (*_PRECISIONS, _DTYPE) if (name := draft.take(key, str))
    }
    key, dtype = next(iter(dtypes.items()), (_DTYPE, "bfloat16"))
    draft.put("model.dtype", None if dtype == "bfloat16" else dtype, key)
    if ("bfloat16" if key == _DTYPE else dtype) != dtypes.get(_DTYPE):
        draft.note(Topic.DIFFERS, dict.fromkeys([key, _DTYPE]), "the trainer and vLLM share spec.model.dtype")


def _engine(draft: ConfigDraft, sidecar: int) -> None:
    if draft.source.values.get(_ENGINE) == "???" or draft.take(_ENGINE, str) != "vllm":
        draft.note(Topic.DIFFERS, [_ENGINE], "vLLM generates")
    _precision(draft)
    if sidecar:
        draft.put("rollout.gpus", sidecar, _PARALLEL)
        draft.put("rollout.tensorParallel", sidecar, _PARALLEL)
        draft.skip(f"{_SHARE} {_SLEEPS}", "vLLM has its GPUs to itself")
    else:
        draft.put("rollout.engine", "Colocated")
        draft.copy(_SHARE, "rollout.gpuMemoryUtilization")
        draft.put("trainerArgs.vllm_enable_sleep_mode", draft.get(_SLEEPS, bool) or None, _SLEEPS)
    carry_correction(draft)


def _nodes_per_replica(draft: ConfigDraft, nodes: int, gpus_a_node: int) -> int | None:
    size, key = max((draft.take(key, int) or -1, key) for key in _SHARDS)
    if size < 1 or size >= nodes * gpus_a_node:
        return None
    chosen = next(n for n in range(1, nodes + 1) if nodes % n == 0 and n * gpus_a_node >= size)
    if chosen * gpus_a_node != size:
        draft.note(Topic.DIFFERS, [key], f"a replica has whole nodes, and here {chosen}")
    return chosen


def _sharding(draft: ConfigDraft, nodes: int, gpus: int, gpus_a_node: int) -> None:
    offloads = [key for key in _OFFLOADS if draft.take(key, bool)]
    if moved := [key for key in offloads if key in _MOVES]:
        text = "weights and optimiser stay on the CPU throughout, where verl moved this state between phases"
        draft.note(Topic.DIFFERS, moved, text)
    if _STEPS_ON_CPU in offloads:
        draft.note(
            Topic.DIFFERS, [_STEPS_ON_CPU], "all of the optimiser is on the CPU, and so are the weights"
        )
    if offloads or nodes * gpus > 1:
        if draft.take(_STRATEGY, str) not in ("fsdp", "fsdp2"):
            text = "the model is sharded, with no tensor, pipeline or expert parallelism"
            draft.note(Topic.DIFFERS, [_STRATEGY], text)
        offload = "OptimizerAndParameters" if offloads else "None"
        carry_sharding(
            draft, Sharding("FSDP2", offload, [], _nodes_per_replica(draft, nodes, gpus_a_node)), _STRATEGY
        )
    draft.skip(_STRATEGY, "a model on one GPU is not sharded")


def _context(draft: ConfigDraft, nodes: int, gpus: int) -> None:
    splitting = [key for key in _CONTEXTS if draft.take(key, int) not in (None, 1)]
    if not splitting:
        return
    key, ranks = splitting[0], nodes * gpus
    if (size := math.gcd(asked := draft.number(key), ranks)) != asked:
        draft.note(Topic.DIFFERS, [key], f"{size}, which divides the trainer's {ranks} ranks")
    if gpus % size:
        text = f"a micro-batch then spans nodes, which is slow; use a divisor of a pod's {gpus} trainer GPUs"
        draft.note(Topic.DIFFERS, [key], text)
    draft.put("training.contextParallel", size if size > 1 else None, key)


def _passes(draft: ConfigDraft) -> None:
    if draft.take(_DYNAMIC, bool):
        draft.copy(_TOKENS, "update.maxTokens")
    else:
        draft.copy(f"{ACTOR}.ppo_micro_batch_size_per_gpu", "training.perDeviceBatchSize")
        draft.skip(_TOKENS, "use_dynamic_bsz is off")


def carry_hardware(draft: ConfigDraft, gpus_a_node: int, key: str) -> int:
    """`key` is where the count comes from. Returns the number of ranks."""
    options = draft.options
    nodes: int = options.nodes if options.overrides_nodes else draft.number("trainer.nnodes")
    draft.put("workers.nodes", nodes, "--nodes" if options.overrides_nodes else "trainer.nnodes")
    draft.skip("trainer.nnodes", "--nodes holds instead", Topic.DIFFERS)
    if options.gpus is not None and draft.has(key):
        draft.note(Topic.DIFFERS, [key], "--gpus holds instead")
    if options.gpus == 0:
        draft.put("workers.gpus", 0, "--gpus")
        keys = [_PARALLEL, _SHARE, _SLEEPS, _ENGINE, _DTYPE, _STRATEGY, *_OFFLOADS, _DYNAMIC, _TOKENS]
        keys += [*_SHARDS, *_CONTEXTS, *_PRECISIONS]
        text = "left out, as with --gpus 0 the trainer's model generates and learns in float32 on the CPU"
        draft.leave_out(keys, Topic.DIFFERS, text)
        return nodes
    gpus, sidecar = _split(draft, gpus_a_node, key)
    draft.put("workers.gpus", gpus, "--gpus" if options.gpus else key)
    _engine(draft, sidecar)
    _sharding(draft, nodes, gpus, gpus_a_node)
    _context(draft, nodes, gpus)
    _passes(draft)
    return nodes * gpus
