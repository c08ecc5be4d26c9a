"""Shares out verl's GPUs, which all both train and generate, between the trainer and vLLM."""

import math

from grpo_cli.importing.launcher import Sharding, carry_sharding
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.verl.draft import ConfigDraft
from grpo_cli.importing.verl.keys import ACTOR, ROLLOUT

GPUS = "trainer.n_gpus_per_node"
_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
_SHARE, _SLEEPS = f"{ROLLOUT}.gpu_memory_utilization", f"{ROLLOUT}.free_cache_engine"
_ENGINE, _DTYPE, _STRATEGY = f"{ROLLOUT}.name", f"{ROLLOUT}.dtype", f"{ACTOR}.strategy"
_OFFLOADS = [
    f"{ACTOR}.fsdp_config.{name}" for name in ("param_offload", "optimizer_offload", "offload_policy")
]
_SHARDS, _ULYSSES = f"{ACTOR}.fsdp_config.fsdp_size", f"{ACTOR}.ulysses_sequence_parallel_size"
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


def _engine(draft: ConfigDraft, sidecar: int) -> None:
    if draft.take(_ENGINE, str) != "vllm":
        draft.note(Topic.DIFFERS, [_ENGINE], "vLLM generates")
    dtype = draft.get(_DTYPE, str)
    draft.put("model.dtype", None if dtype == "bfloat16" else dtype, _DTYPE)
    if sidecar:
        draft.put("rollout.gpus", sidecar, _PARALLEL)
        draft.put("rollout.tensorParallel", sidecar, _PARALLEL)
        draft.skip(f"{_SHARE} {_SLEEPS}", "vLLM has its GPUs to itself")
    else:
        draft.put("rollout.engine", "Colocated")
        draft.copy(_SHARE, "rollout.gpuMemoryUtilization")
        draft.put("trainerArgs.vllm_enable_sleep_mode", draft.get(_SLEEPS, bool) or None, _SLEEPS)
    name = "vllm_importance_sampling_correction"
    draft.put(f"trainerArgs.{name}", False)
    text = "off, as in verl; remove the line to correct for the gap to vLLM's probabilities"
    draft.note(Topic.ASSUMED, [name], text)


def _nodes_per_replica(draft: ConfigDraft, nodes: int, gpus_a_node: int) -> int | None:
    if (size := draft.take(_SHARDS, int) or -1) < 1 or size >= nodes * gpus_a_node:
        return None
    chosen = next(n for n in range(1, nodes + 1) if nodes % n == 0 and n * gpus_a_node >= size)
    if chosen * gpus_a_node != size:
        draft.note(Topic.DIFFERS, [_SHARDS], f"a replica has whole nodes, and here {chosen}")
    return chosen


def _sharding(draft: ConfigDraft, nodes: int, gpus: int, gpus_a_node: int) -> None:
    offloads = [key for key in _OFFLOADS if draft.take(key, bool)]
    if moved := [key for key in offloads if key != _OFFLOADS[-1]]:
        text = "weights and optimiser stay on the CPU throughout, where verl moved this state between phases"
        draft.note(Topic.DIFFERS, moved, text)
    if offloads or (nodes * gpus > 1 and not draft.at("training.lora")):
        if draft.take(_STRATEGY, str) not in ("fsdp", "fsdp2"):
            draft.note(
                Topic.DIFFERS, [_STRATEGY], "the model is sharded, with no tensor or pipeline parallelism"
            )
        offload = "OptimizerAndParameters" if offloads else "None"
        carry_sharding(
            draft, Sharding("FSDP2", offload, [], _nodes_per_replica(draft, nodes, gpus_a_node)), _STRATEGY
        )
    draft.skip(_STRATEGY, "one GPU, or a model with adapters, is not sharded")


def _context(draft: ConfigDraft, ranks: int) -> None:
    asked = draft.number(_ULYSSES)
    if (size := math.gcd(asked, ranks)) != asked:
        draft.note(Topic.DIFFERS, [_ULYSSES], f"{size}, which divides the trainer's {ranks} ranks")
    draft.put("training.contextParallel", size if size > 1 else None, _ULYSSES)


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
        keys += [_SHARDS, _ULYSSES]
        text = "left out, as with --gpus 0 the trainer's model generates and learns in float32 on the CPU"
        draft.leave_out(keys, Topic.DIFFERS, text)
        return nodes
    gpus, sidecar = _split(draft, gpus_a_node, key)
    draft.put("workers.gpus", gpus, "--gpus" if options.gpus else key)
    _engine(draft, sidecar)
    _sharding(draft, nodes, gpus, gpus_a_node)
    _context(draft, nodes * gpus)
    _passes(draft)
    return nodes * gpus
