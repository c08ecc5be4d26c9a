"""How many steps a run takes, and which of them it saves."""

import math

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run_spec import RunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.preflight.verdicts import passed, warning

_FEW_STEPS = 10
_WORTH_A_CHECKPOINT = 100
_MANY_SAVES = 100


def steps_per_epoch(spec: RunSpec, items: int) -> int:
    """`items` are prompts, questions, or the sequences of an SFTRun."""
    if isinstance(spec, RetrieverRunSpec):
        return math.ceil(items * spec.retrieval.picks / spec.step_size)
    if isinstance(spec, GRPORunSpec):
        batches = max(items // (spec.batch_size // spec.algorithm.generations), 1)
        micro_batches = batches * spec.passes_per_batch
    else:
        assert isinstance(spec, SFTRunSpec)
        rounded = math.floor if spec.trainer_args.dataloader_drop_last else math.ceil
        micro_batches = rounded(items / (spec.training.per_device_batch_size * spec.workers.world_size))
    return max(1, math.ceil(micro_batches / spec.training.gradient_accumulation_steps))


def total_steps(spec: RunSpec, items: int) -> int:
    epochs = spec.training.epochs if isinstance(spec, LanguageRunSpec) else None
    return spec.training.max_steps or math.ceil((epochs or 1) * steps_per_epoch(spec, items))


def save_interval(spec: RunSpec, total: int) -> int:
    """Returns the steps between saves, rounded up so that a save finds all completions used up."""
    cycle = spec.cycle_steps if isinstance(spec, GRPORunSpec) else 1
    return math.ceil(spec.checkpoints.interval(total) / cycle) * cycle


def is_saved(spec: RunSpec, step: int, total: int) -> bool:
    return 0 < step <= total and (step == total or step % save_interval(spec, total) == 0)


def count_saves(spec: RunSpec, total: int) -> int:
    return math.ceil(total / save_interval(spec, total))


def check_steps(spec: RunSpec, items: int, *, is_exact: bool = True) -> list[Check]:
    total, training, found = total_steps(spec, items), spec.training, []
    saves, interval = count_saves(spec, total), min(total, save_interval(spec, total))
    about = "" if is_exact or training.max_steps else "about "
    plan = (
        f"Steps: {about}{total:,} (passes over the data: {total / steps_per_epoch(spec, items):.3g}). "
        f"Saves: {saves:,}, every {interval:,} steps."
    )
    if training.max_steps is None and total < _FEW_STEPS:
        fix = "So few updates teach little. Raise spec.training.epochs, or make the batch smaller."
        found.append(warning("steps", "FewSteps", f"{plan} {fix}"))
    if saves == 1 and total >= _WORTH_A_CHECKPOINT:
        fix = (
            "There is no export before the end, and a crash loses up to spec.checkpoints.maxIntervalSeconds "
        )
        fix += "of training. Lower spec.checkpoints.every."
        found.append(warning("steps", "NoCheckpoints", f"{plan} {fix}"))
    if saves > _MANY_SAVES and spec.has_side_jobs:
        fix = "Each is published or benchmarked, and stays on the volume until then."
        found.append(warning("steps", "ManySaves", f"{plan} {fix} Raise spec.checkpoints.every."))
    if training.learning_rate == 0:
        fix = "spec.training.learningRate is 0, so no step changes the model. Raise it."
        found.append(warning("steps", "NoLearning", f"{plan} {fix}"))
    return found or [passed("steps", plan)]
