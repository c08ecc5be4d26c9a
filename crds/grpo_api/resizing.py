"""Which other numbers of nodes and GPUs a checkpoint can go on with."""

from grpo_api.base import Problem, TransitionRule
from grpo_api.divisors import divisors, nearest
from grpo_api.grpo_modes import HAS_EPISODES
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec

_NODES, _GPUS = "workers.nodes", "workers.gpus"
_MICRO_BATCH, _PASSES = "training.perDeviceBatchSize", "training.gradientAccumulationSteps"
LAYOUT = (_NODES, _GPUS, _MICRO_BATCH, _PASSES)
RESIZABLE = (*LAYOUT, "training.nodesPerReplica", "training.contextParallel")
"""The fixed fields that a resize may change."""
_SHARDINGS = ["DDP", "FSDP2"]

MAY_RESIZE = (
    f"oldSelf.spec.training.sharding in {_SHARDINGS} && oldSelf.spec.suspend"
    " && has(oldSelf.status.phase) && oldSelf.status.phase == 'Suspended'"
)
"""In CEL, for a run that has started."""

_ZERO = "ZeRO's checkpoints fit only the layout that saved them"
_DEVICE = "cannot change to or from 0, since the precision and the engine would change too"
_STEP = "nodes x GPUs x perDeviceBatchSize x gradientAccumulationSteps must stay the same"
_GENERATION = "must stay the same with trainerArgs.steps_per_generation"


def can_resize(spec: RunSpec) -> bool:
    return isinstance(spec, LanguageRunSpec) and spec.training.sharding in _SHARDINGS


def _layout(spec: RunSpec) -> dict[str, int]:
    workers, training = spec.workers, spec.training
    values = workers.nodes, workers.gpus, training.per_device_batch_size, training.gradient_accumulation_steps
    return dict(zip(LAYOUT, values, strict=True))


def shape_of(spec: RunSpec) -> list[int | None]:
    """The values of `RESIZABLE`."""
    training = spec.training
    others = (getattr(training, name, None) for name in ("nodes_per_replica", "context_parallel"))
    return [*_layout(spec).values(), *others]


def _fixes_passes(spec: RunSpec) -> bool:
    """Whether a batch is counted in passes of its own, so that other passes would make another batch."""
    return isinstance(spec, GRPORunSpec) and spec.trainer_args.steps_per_generation is not None


def _values_that_work(old: RunSpec, new: RunSpec, *, keeps_passes: bool) -> str:
    ranks, passes = new.workers.world_size, old.training.gradient_accumulation_steps
    shared = old.step_size // passes if keeps_passes else old.step_size
    if shared % ranks:
        return f"{ranks} ranks cannot share that; nodes x GPUs can be {nearest(divisors(shared), ranks)}"
    size = shared // ranks
    if not keeps_passes:  # the largest micro-batch that is known to fit
        size = max(each for each in divisors(size) if each <= old.training.per_device_batch_size)
    passes = old.step_size // (ranks * size)
    return f"with {ranks} ranks, set perDeviceBatchSize to {size} and gradientAccumulationSteps to {passes}"


def problems_of_resize(old: RunSpec, new: RunSpec) -> list[Problem]:
    """Why a checkpoint of `old` cannot go on in the layout of `new`."""
    before, after = _layout(old), _layout(new)
    if not (changed := [path for path in LAYOUT if before[path] != after[path]]):
        return []
    if not can_resize(old):
        cause = _ZERO if isinstance(old, LanguageRunSpec) else "a RetrieverRun keeps its layout"
        return [Problem(f"spec.{path}", f"{cause}; set it back to {before[path]}") for path in changed]
    if bool(before[_GPUS]) != bool(after[_GPUS]):
        return [Problem(f"spec.{_GPUS}", f"{_DEVICE}; set it back to {before[_GPUS]}")]
    if all(isinstance(spec, GRPORunSpec) and spec.has_episodes for spec in (old, new)):
        return []  # episodes.groups sizes the batch
    keeps_passes = _fixes_passes(old) or _fixes_passes(new)
    fix = _values_that_work(old, new, keeps_passes=keeps_passes)
    if old.step_size != new.step_size:
        return [Problem(f"spec.{changed[0]}", f"{_STEP}, which is {old.step_size}; {fix}")]
    if keeps_passes and _PASSES in changed:
        return [Problem(f"spec.{_PASSES}", f"{_GENERATION}; {fix}")]
    return []


def _step_size(spec: str) -> str:
    processes = f"({spec}.{_GPUS} > 0 ? {spec}.{_GPUS} : 1)"
    return f"{spec}.{_NODES} * {processes} * {spec}.{_MICRO_BATCH} * {spec}.{_PASSES}"


def rules_of_resize(kind: type[LanguageRunSpec], not_started: str) -> list[TransitionRule]:
    """The same for the API server, whose messages hold no values."""
    is_no_resize, is_grpo = f"{not_started} || !({MAY_RESIZE})", issubclass(kind, GRPORunSpec)
    has_episodes = f" || {HAS_EPISODES.replace('self.', 'self.spec.')}" if is_grpo else ""
    rules = [
        TransitionRule(
            cel=f"{is_no_resize} || (self.spec.{_GPUS} == 0) == (oldSelf.spec.{_GPUS} == 0)",
            message=f"{_DEVICE}; change it back",
            field=f"spec.{_GPUS}",
        ),
        TransitionRule(
            cel=f"{is_no_resize} || {_step_size('self.spec')} == {_step_size('oldSelf.spec')}{has_episodes}",
            message=f"{_STEP}; in the same patch, divide one of the last two by what you multiply the ranks "
            "by, such as by 2 for twice the nodes",
            field=f"spec.{_PASSES}",
        ),
    ]
    same_passes = TransitionRule(
        cel=f"{is_no_resize} || !has(self.spec.trainerArgs.steps_per_generation)"
        f" || self.spec.{_PASSES} == oldSelf.spec.{_PASSES}",
        message=f"{_GENERATION}; change perDeviceBatchSize instead",
        field=f"spec.{_PASSES}",
    )
    return [*rules, same_passes] if is_grpo else rules
