"""Looks for the mildest change of layout with which a run fits. The batch always stays the same."""

import json
import math
from collections.abc import Iterator
from fractions import Fraction

from pydantic import ValidationError

from grpo_api.base import Json
from grpo_api.divisors import divisors
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.overrides import assign
from grpo_api.spec import GRPORunSpec
from grpo_api.validation import cross_field_problems
from grpo_trainer.preflight.footprint import estimate, offloaded_bytes
from grpo_trainer.preflight.shape import Shape, pod_bytes
from grpo_trainer.preflight.verdicts import size

_MOST_NODES = 64
_FILLED = 0.9  # the rest is for the estimate's error


def changed(spec: LanguageRunSpec, changes: Json) -> LanguageRunSpec | None:
    """The spec with these values at these paths, unless the API would refuse it."""
    document = spec.to_json()
    for path, value in changes.items():
        assign(document, path, value)
    try:
        found = type(spec).model_validate(document)
    except ValidationError:
        return None
    return None if any(cross_field_problems(found, "spec")) else found


def _batch(spec: LanguageRunSpec, per_device: int, for_each_rank: int) -> Json:
    """`for_each_rank` counts the sequences of a step."""
    micro_batches = for_each_rank // per_device
    changes: Json = {
        "training.perDeviceBatchSize": per_device,
        "training.gradientAccumulationSteps": micro_batches,
    }
    if isinstance(spec, GRPORunSpec) and (sampled := spec.trainer_args.steps_per_generation):
        scaled = Fraction(sampled * micro_batches, spec.training.gradient_accumulation_steps)
        # The API refuses 0, as it should a batch that does not divide.
        changes["trainerArgs.steps_per_generation"] = int(scaled) if scaled.denominator == 1 else 0
    return changes


def _shorter_passes(spec: LanguageRunSpec, shape: Shape, length: int) -> Iterator[Json]:
    """From the passes as they are to the shortest that a rank can be left with."""
    training = spec.training
    for_each_rank = training.per_device_batch_size * training.gradient_accumulation_steps
    splits = [n for n in divisors(shape.context_heads) if n > training.context_parallel]
    yield {}
    if isinstance(spec, GRPORunSpec) and spec.packs_updates:
        for split in (training.context_parallel, *splits):
            tokens = math.ceil(length / split)
            fewer = {"update.maxTokens": tokens} if tokens < spec.pass_tokens else {}
            yield {"training.contextParallel": split} | fewer
    else:
        yield from (_batch(spec, n, for_each_rank) for n in divisors(training.per_device_batch_size)[-2::-1])
        yield from (_batch(spec, 1, for_each_rank) | {"training.contextParallel": split} for split in splits)


def _more_nodes(spec: LanguageRunSpec) -> Iterator[Json]:
    training, nodes = spec.training, spec.workers.nodes
    for_each_node = nodes * training.per_device_batch_size * training.gradient_accumulation_steps
    is_of_episodes = isinstance(spec, GRPORunSpec) and spec.has_episodes  # whose batch ranks do not change
    for more in range(nodes + 1, _MOST_NODES + 1):
        if is_of_episodes:
            yield {"workers.nodes": more}
        elif for_each_node % more == 0:
            share = for_each_node // more
            per_device = max(n for n in divisors(share) if n <= training.per_device_batch_size)
            yield {"workers.nodes": more} | _batch(spec, per_device, share)


def _layouts(spec: LanguageRunSpec) -> Iterator[Json]:
    """First those on the same GPUs that learn the same, then more GPUs, and last adapters."""
    training, has_gpus = spec.training, spec.workers.gpus > 0
    yield {}
    yield (recomputed := {"training.gradientCheckpointing": True})
    sharded: Json = recomputed | {"training.sharding": "FSDP2"}
    if training.uses_deepspeed or changed(spec, sharded) is None:
        sharded |= {"training.sharding": "ZeRO3"}
    yield sharded
    for nodes in divisors(spec.workers.nodes):
        if nodes > (training.nodes_per_replica or spec.workers.nodes):
            yield sharded | {"training.nodesPerReplica": nodes}
    sharded |= {"training.nodesPerReplica": None}
    offloads = [{"training.offload": name} for name in ("Optimizer", "OptimizerAndParameters") if has_gpus]
    yield from (sharded | offload for offload in offloads)
    yield from (sharded | nodes for nodes in _more_nodes(spec))
    if training.lora is None:
        yield from (sharded | each | {"training.lora": {"rank": 16}} for each in ({}, *offloads))


def _candidates(spec: LanguageRunSpec, shape: Shape, length: int) -> Iterator[tuple[Json, LanguageRunSpec]]:
    for layout in _layouts(spec):
        if laid_out := changed(spec, layout):
            for passes in _shorter_passes(laid_out, shape, length):
                if found := changed(laid_out, passes):
                    yield layout | passes, found


def _written(spec: LanguageRunSpec, changes: Json) -> str:
    """As YAML, without the values that the spec has already."""
    before, sections = spec.to_json(), dict[str, list[str]]()
    for path, value in changes.items():
        section, name = path.split(".")
        if value != before[section].get(name):
            sections.setdefault(section, []).append(f"{name}: {json.dumps(value)}".replace('"', ""))
    return (
        "{" + ", ".join(f"{section}: {{{', '.join(values)}}}" for section, values in sections.items()) + "}"
    )


def advice(spec: LanguageRunSpec, shape: Shape, length: int, room: int) -> str:
    """Names the mildest change to the spec with which a trainer fits in `room` bytes."""
    for changes, candidate in _candidates(spec, shape, length):
        total, offloaded = estimate(candidate, shape, length, room).total, offloaded_bytes(candidate, shape)
        if total <= _FILLED * room and offloaded <= _FILLED * (pod_bytes(spec) or math.inf):
            on_host = f", and {size(offloaded)} of each pod's memory" if offloaded else ""
            return f"With {_written(spec, changes)} in spec it needs {size(total)}{on_host}."
    if isinstance(spec, GRPORunSpec) and spec.engine in ("Transformers", "Colocated"):
        return "The sampler needs GPUs of its own. Set spec.rollout.engine to Sidecar or Pool."
    return "Use GPUs with more memory, shorter sequences or a smaller model."
