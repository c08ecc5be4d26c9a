"""`grpo run --cpu`: the changes that put a run in one process on the CPU, with the same batch."""

from grpo_api.base import Json
from grpo_api.modes import unread_fields
from grpo_api.overrides import assign, parts_of
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run import Run
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.sweep import GRPOSweep
from grpo_api.validation import parse, parse_run
from grpo_api.variants import combinations, members_of


def _changes(spec: RunSpec) -> Json:
    # The batch of episodes does not depend on the processes.
    processes = 1 if isinstance(spec, GRPORunSpec) and spec.has_episodes else spec.workers.world_size
    unset = ["model.dtype", "model.attention", "training.offload", "evaluation.gpus"]
    unset += ["training.nodesPerReplica", "training.contextParallel"]
    unset += ["trainerArgs.tf32", "trainerArgs.use_liger_kernel", "rollout.overlap"]
    changes = dict.fromkeys(
        [*unset, *(f"benchmarks.{index}.gpus" for index in range(len(spec.benchmarks)))]
    ) | {
        "workers.nodes": 1,
        "workers.gpus": 0,
        "training.sharding": "DDP",
        "training.gradientAccumulationSteps": spec.training.gradient_accumulation_steps * processes,
    }
    if isinstance(spec, RetrieverRunSpec):
        changes |= {"training.sharding": None, "reader.sidecar.gpus": None, "reader.sidecar.dtype": None}
    if isinstance(spec, GRPORunSpec):
        per_generation = spec.trainer_args.steps_per_generation
        changes |= {
            "rollout.engine": "Transformers",
            "rollout.gpus": None,
            "rollout.pool": None,
            "rollout.tensorParallel": None,
            "trainerArgs.steps_per_generation": per_generation and per_generation * processes,
        }
    return changes


def _all_changes(spec: RunSpec) -> Json:
    """With the removal of the fields that nothing reads any more, such as the sidecar's."""
    changes, moved = _changes(spec), spec.to_json()
    for path, value in changes.items():
        assign(moved, path, value)
    return changes | dict.fromkeys(found.field for found in unread_fields(type(spec).model_validate(moved)))


def _moved(run: Run, source: str) -> Run:
    document = run.to_json()
    for path, value in _all_changes(run.spec).items():
        assign(document["spec"], path, value)
    return parse_run(document, source)


def on_cpu(obj: Run | GRPOSweep, source: str) -> Run | GRPOSweep:
    if isinstance(obj, Run):
        return _moved(obj, source)
    document, shared, variants = obj.to_json(), _all_changes(obj.spec.template.spec), []
    for path, value in shared.items():
        assign(document["spec"]["template"]["spec"], path, value)
    # Each run becomes a variant, with those of its changes that the template's do not already make.
    for (name, own), member in zip(combinations(obj), members_of(obj, source), strict=True):
        replaced = tuple(".".join(parts_of(path)) + "." for path, _ in own)
        changes = _all_changes(member.run.spec)
        further = {
            path: value
            for path, value in changes.items()
            if shared.get(path) != value or f"{path}.".startswith(replaced)
        }
        # A field of the pool, say, would bring the pool back.
        removed = tuple(f"{path}." for path, value in changes.items() if value is None)
        kept = {path: value for path, value in own if not ".".join(parts_of(path)).startswith(removed)}
        variants.append({"name": name, "set": kept | further})
    document["spec"] |= {"grid": None, "variants": variants}
    return parse(GRPOSweep, document, source)
