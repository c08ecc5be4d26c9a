"""What a recipe leaves to its launch script: GPUs, sharding and disk."""

import copy
from dataclasses import dataclass, replace

from grpo_api.overrides import assign
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Algorithm
from grpo_cli.importing import launcher
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.launcher import Sharding
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.open_r1.launch import MOST_GPUS, NODE_GPUS, Launch, read_launch
from grpo_cli.importing.source import Source
from grpo_cli.importing.volumes import size_volumes

_NEED_A_GPU = (
    "model.dtype",
    "model.attention",
    "rollout.gpuMemoryUtilization",
    "rollout.tensorParallel",
    "rollout.gpus",
    "trainerArgs.use_liger_kernel",
    "trainerArgs.tf32",
)


def _without_batch_rules(draft: Draft) -> RunSpec:
    """The spec, checked but for the rules that depend on the number of GPUs."""
    spec = copy.deepcopy(draft.spec)
    assign(spec, "workers.gpus", 0 if draft.options.gpus == 0 else 1)
    if draft.kind == "GRPORun":
        assign(spec, "rollout.tensorParallel", None)
        generations = draft.at("algorithm.generations")
        if generations is None or (type(generations) is int and 2 <= generations <= 1024):
            assign(spec, "algorithm.generations", 2)  # which any batch of two nodes divides by
            assign(spec, "workers.nodes", 2)
    return draft.checked(spec)


@dataclass(frozen=True)
class _Batch:
    """What a number of GPUs must suit."""

    nodes: int
    per_device: int
    passes: int
    generations: int
    fixed: int | None
    """The whole batch, where the recipe sets it."""
    tensor_parallel: int
    """Of a vLLM on the trainer's GPUs."""

    def per_pass(self, gpus: int) -> int:
        return self.nodes * max(gpus, 1) * self.per_device

    def fits(self, gpus: int) -> bool:
        size = self.fixed or self.per_pass(gpus) * self.passes
        return not (size % self.per_pass(gpus) or size % self.generations or gpus % self.tensor_parallel)

    def rule(self, passes_key: str) -> str:
        product = f"nodes ({self.nodes}) x GPUs x per_device_train_batch_size ({self.per_device})"
        groups = f"must divide by the {self.generations} generations"
        rule = (
            f"generation_batch_size ({self.fixed}) {groups}, and by {product}"
            if self.fixed
            else f"{product} x {passes_key} ({self.passes}) {groups}"
        )
        return rule + ", and the GPUs by vllm_tensor_parallel_size" * (self.tensor_parallel > 1)


def _with_whole_groups(draft: Draft, batch: _Batch, gpus: int) -> _Batch:
    """Some forks split a group between steps. The nearest batch that does not is taken, if it is close."""
    counts = range(batch.passes - batch.passes // 4, batch.passes + batch.passes // 4 + 1)
    fitting = (count for count in counts if replace(batch, passes=count).fits(gpus))
    passes = min(fitting, key=lambda count: abs(count - batch.passes), default=batch.passes)
    if passes != batch.passes:
        key = "gradient_accumulation_steps"
        draft.put("training.gradientAccumulationSteps", passes, key)
        size = batch.per_pass(gpus) * batch.passes
        cause = f"a batch of {size} does not hold whole groups of {batch.generations}"
        draft.note(Topic.DIFFERS, [key], f"{passes} and not {batch.passes}, as {cause}")
    return replace(batch, passes=passes)


def _grpo_gpus(draft: Draft, spec: GRPORunSpec, launch: Launch) -> int:
    per_generation = spec.trainer_args.steps_per_generation
    shared = draft.get("vllm_tensor_parallel_size", int) if spec.engine == "Colocated" else None
    batch = _Batch(
        launch.nodes,
        spec.training.per_device_batch_size,
        per_generation or spec.training.gradient_accumulation_steps,
        draft.at("algorithm.generations") or Algorithm().generations,
        draft.get("generation_batch_size", int),
        max(shared or 1, 1),
    )
    if launch.gpus and draft.options.gpus is None and not per_generation:
        batch = _with_whole_groups(draft, batch, launch.gpus)
    fitting, asked = list(filter(batch.fits, range(1, MOST_GPUS + 1))), launch.gpus
    usual = max(NODE_GPUS - spec.sidecar_gpus, 1)
    # More than the usual count would not fit on the node, so fewer come first.
    nearest = min(fitting, key=lambda count: (count > usual, abs(count - usual)), default=usual)
    gpus = nearest if asked is None else asked
    if not batch.fits(gpus):
        counts = [count for count in fitting if count <= NODE_GPUS] or fitting[:3]
        fix = f"use --gpus {' or '.join(map(str, counts))}" if counts else "no count does, so change one"
        start = "" if asked is None else f"{launch.origin} does not fit: "
        rule = batch.rule("steps_per_generation" if per_generation else "gradient_accumulation_steps")
        draft.refuse("num_generations", f"{start}{rule}; {fix}")
    elif asked is None:
        vllm = f" and {spec.sidecar_gpus} for vLLM" * spec.has_sidecar
        why = "as in open-r1" if gpus == usual else f"as {usual} would not give whole groups"
        text = f"{gpus} trainer GPUs{vllm} a node, {why}. --gpus changes it, and the batch"
        draft.note(Topic.ASSUMED, (), text)
    elif draft.options.gpus is None and usual < gpus <= NODE_GPUS:
        text = f"with vLLM, a node needs {gpus + spec.sidecar_gpus} GPUs; --set vllm_mode=colocate shares the"
        draft.note(Topic.TO_DO, ["num_processes"], f"{text} trainer's, and --nodes spreads them")
    if batch.fixed is not None:
        if per_generation:
            draft.refuse("generation_batch_size", "steps_per_generation says the same; keep one of them")
        passes = batch.fixed // batch.per_pass(gpus)
        draft.put("trainerArgs.steps_per_generation", passes, "generation_batch_size")
    return gpus


def _own_sharding(draft: Draft, launch: Launch) -> tuple[str, Sharding] | None:
    source = draft.source
    if config := source.values.get("deepspeed"):
        is_inline = isinstance(config, dict)
        found = (
            Source(source.path, config) if is_inline else launcher.linked(source, "deepspeed", str(config))
        )
        return "deepspeed", launcher.sharding_of(found)
    if source.values.get("fsdp"):
        words = ["full_shard"] if source.values["fsdp"] is True else draft.get("fsdp", list) or []
        strategy = next((word for word in words if "shard" in str(word)), "full_shard")
        return "fsdp", launcher.from_fsdp(
            source.path, "fsdp", strategy, offloads="offload" in words, notes=[]
        )
    if launch.config:
        key, config = launch.config
        counts = ("num_processes", "num_machines")  # read_launch has taken these
        rest = {name: value for name, value in config.values.items() if name not in counts}
        return key, launcher.sharding_of(Source(config.path, rest))
    return None


def _sharding(draft: Draft, gpus: int, launch: Launch) -> None:
    if draft.options.launcher:
        draft.leave_out(["deepspeed", "fsdp"], Topic.DIFFERS, "the config on the command line holds instead")
        found: tuple[str, Sharding] | None = ("--accelerate", launcher.sharding_of(draft.options.launcher))
    else:
        found = _own_sharding(draft, launch)
        draft.account_for("deepspeed", "fsdp")
        if launch.config:
            draft.account_for(launch.config[0])
    if found:
        key, chosen = found
        launcher.carry_sharding(draft, chosen, key)
    elif gpus and draft.at("training.lora") is None:
        draft.put("training.sharding", "ZeRO3")
        text = "ZeRO3, since a recipe does not say how to shard; --accelerate FILE takes it from your config"
        draft.note(Topic.ASSUMED, (), text)


def carry_hardware(draft: Draft) -> None:
    """Needs the rest of the spec, and raises InvalidRun if that is wrong."""
    if draft.options.gpus == 0:
        for path in _NEED_A_GPU:
            draft.drop(path, Topic.DIFFERS, "left out, as --gpus 0 trains in float32 on the CPU")
    launch = read_launch(draft)
    spec, gpus = _without_batch_rules(draft), launch.gpus
    if isinstance(spec, GRPORunSpec):
        gpus = _grpo_gpus(draft, spec, launch)
    elif gpus is None:
        gpus = NODE_GPUS
        draft.note(Topic.ASSUMED, (), f"{gpus} GPUs a node, as in open-r1. --gpus changes it, and the batch")
    draft.put(
        "workers.nodes", launch.nodes, "--nodes" if launch.nodes == draft.options.nodes else "num_machines"
    )
    draft.put("workers.gpus", gpus, "--gpus")
    _sharding(draft, gpus, launch)
    size_volumes(draft, spec)
