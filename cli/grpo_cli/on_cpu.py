"""`grpo run --cpu`: the changes that put a run in one process on the CPU, with the same batch."""

from grpo_api.base import Json
from grpo_api.overrides import assign
from grpo_api.run import Run
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.sweep import GRPOSweep, Variant
from grpo_api.validation import parse, parse_run
from grpo_api.variants import combinations, members_of


def _changes(spec: RunSpec) -> Json:
    processes = spec.workers.world_size
    unset = ["model.dtype", "model.attention", "training.offload", "evaluation.gpus", "liger"]
    unset += ["trainerArgs.use_liger_kernel", "trainerArgs.tf32", "rollout.overlap"]
    changes = dict.fromkeys(
        [*unset, *(f"benchmarks.{index}.gpus" for index in range(len(spec.benchmarks)))]
    ) | {
        "workers.nodes": 1,
        "workers.gpus": 0,
        "training.sharding": "DDP",
        "training.gradientAccumulationSteps": spec.training.gradient_accumulation_steps * processes,
    }
    if isinstance(spec, GRPORunSpec):
        per_generation = spec.trainer_args.steps_per_generation
        changes |= {
            "rollout.engine": "Transformers",
            "rollout.gpus": None,
            "rollout.tensorParallel": None,
            "trainerArgs.steps_per_generation": per_generation and per_generation * processes,
        }
    return changes


def _moved(run: Run, source: str) -> Run:
    document = run.to_json()
    for path, value in _changes(run.spec).items():
        assign(document["spec"], path, value)
    return parse_run(document, source)


def on_cpu(obj: Run | GRPOSweep, source: str) -> Run | GRPOSweep:
    if isinstance(obj, Run):
        return _moved(obj, source)
    # Each run's own batch decides its changes, so each becomes a variant that states them.
    variants = []
    for (name, own), member in zip(combinations(obj), members_of(obj, source), strict=True):
        changes = dict(own) | _changes(member.run.spec)
        variants.append(Variant(name=name, set=changes).model_dump(exclude_unset=True))
    document = obj.to_json()
    document["spec"] |= {"grid": None, "variants": variants}
    return parse(GRPOSweep, document, source)
