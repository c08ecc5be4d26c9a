"""Findings on a trainer or samplers that wait for long, with the setting that would end the wait."""

import math

from grpo_api.findings import Finding, FindingReason
from grpo_api.spec import GRPORunSpec
from grpo_trainer.health.history import History
from grpo_trainer.health.waits import Span
from grpo_trainer.health.wording import finding

_LEAST_BATCHES, _LEAST_SECONDS = 10, 600
# Shares of the time. Samplers get more room, since some to spare is what keeps the trainer busy.
_TRAINER_LIMIT, _SAMPLER_LIMIT, _NEGLIGIBLE = 0.25, 0.35, 0.1
_TARGET_LOAD = 0.85
# The most that the API accepts.
_MOST_GPUS, _MOST_REPLICAS = 72, 256
# The API allows more, but the further the weights lag, the less a run learns from each batch.
_MOST_ADVISED_STALENESS = 16


def long_wait(history: History, *, may_be_staler: bool) -> Finding | None:
    """`may_be_staler` is false for a run whose importance weights have suffered already."""
    spec, waits = history.spec, history.waits
    span = waits.steady(least_batches=_LEAST_BATCHES, least_seconds=_LEAST_SECONDS) if waits else None
    if not (isinstance(spec, GRPORunSpec) and span and span.servers and span.served):
        return None
    if spec.rollout.overlap != (span.staleness is not None):
        return None  # the spec has changed, and its attempt has taken no step yet
    trainer, samplers = _shares(span)
    if trainer < _TRAINER_LIMIT and samplers < _SAMPLER_LIMIT:
        return None
    reason: FindingReason = "TrainerWaits" if trainer >= _TRAINER_LIMIT else "SamplersWait"
    return finding(
        history,
        reason,
        f"In steps {span.first_step} to {span.last_step}, the trainer waited {trainer:.0%} of the time and "
        f"the samplers {samplers:.0%}.",
        _with_overlap(spec, span, may_be_staler) if spec.rollout.overlap else _in_lock_step(spec, span),
    )


def _shares(span: Span) -> tuple[float, float]:
    return span.trainer_share, span.sampler_share or 0


def _is_grading_slow(span: Span) -> bool:
    return span.trainer_share >= _TRAINER_LIMIT and span.grading > span.waited / 2


def _slow_rewards(span: Span) -> str:
    return (
        f"Grading took {span.share_of(span.grading):.0%}, which no split of GPUs shortens. Speed up the "
        "slowest reward; for programs, give the sandbox more capacity."
    )


def _in_lock_step(spec: GRPORunSpec, span: Span) -> str:
    if _is_grading_slow(span):
        return _slow_rewards(span)
    if spec.trainer_args.vllm_importance_sampling_correction is False:
        return (
            "They take turns. A new run without trainerArgs.vllm_importance_sampling_correction could use "
            "rollout.overlap, so that both work at once."
        )
    trainer, samplers = _shares(span)
    advice = "They take turns. Set rollout.overlap to true, so that both work at once."
    # Where one side has nearly all the work, overlap alone gains little.
    if samplers < _TRAINER_LIMIT and (more := _more_samplers(spec, span, staleness=1)):
        return f"{advice} {more}"
    if trainer < _TRAINER_LIMIT and (fewer := _fewer_samplers(spec, span)):
        return f"{advice} {fewer}"
    return advice


def _with_overlap(spec: GRPORunSpec, span: Span, may_be_staler: bool) -> str:
    trainer, samplers = _shares(span)
    if trainer < _NEGLIGIBLE:
        return " ".join(filter(None, [_fewer_samplers(spec, span), _faster_trainer(span)]))
    if _is_grading_slow(span):
        return _slow_rewards(span)
    is_late, do_both_wait = span.late > span.waited / 2, samplers >= _TRAINER_LIMIT
    if not (is_late or do_both_wait) and (more := _more_samplers(spec, span, spec.max_staleness)):
        return more
    can_be_staler = may_be_staler and spec.max_staleness < _MOST_ADVISED_STALENESS
    staler = f"Set rollout.maxStaleness to {_staleness_needed(spec, span)}" if can_be_staler else None
    if do_both_wait and not is_late:
        if not _is_at_bound(spec, span):
            return _neither_side(spec)
        # Groups that are with no server, and have not finished, are with their rewards or environments.
        both_at_once = trainer + samplers - 1
        if both_at_once >= _TRAINER_LIMIT and _groups_under_way(spec, spec.max_staleness) >= 2 * span.servers:
            return _neither_side(spec) + (f" {staler} if they have capacity to spare." if staler else "")
    cause = "The wait is for late groups." if is_late else "Too few groups are under way to fill the servers."
    if staler:
        return f"{cause} {staler}."
    slow = "episodes, with their tools and rewards" if spec.has_episodes else "answers and their rewards"
    return f"{cause} More staleness would harm learning, so shorten the slowest {slow}."


def _neither_side(spec: GRPORunSpec) -> str:
    if spec.has_episodes:
        return (
            "Neither holds the other up: episodes spend their time in the environment, tools or rewards. "
            "Speed those up, or raise episodes.maxConcurrent."
        )
    return "Neither holds the other up, so look for slow rewards."


def _is_at_bound(spec: GRPORunSpec, span: Span) -> bool:
    """A bound that no token has reached has held nothing back."""
    steps = spec.max_staleness * spec.passes_per_batch // spec.training.gradient_accumulation_steps
    return (span.staleness or 0) >= steps


def _groups_under_way(spec: GRPORunSpec, staleness: int) -> int:
    return (staleness + 1) * spec.batch_size // spec.algorithm.generations


def _staleness_needed(spec: GRPORunSpec, span: Span) -> int:
    """A bound of k has k + 1 batches under way, and by Little's law the pace grows with their number."""
    trainer, samplers = _shares(span)
    avoidable = min(max(span.share_of(span.late), min(trainer, samplers)), 0.99)
    needed = math.ceil(round((spec.max_staleness + 1) / (1 - avoidable), 2)) - 1
    return min(max(needed, spec.max_staleness + 1), _MOST_ADVISED_STALENESS)


def _load(span: Span) -> float:
    """The samplers' work as a multiple of what they can do while the trainer does its own."""
    trainer, samplers = _shares(span)
    return (1 - samplers) / max(1 - trainer, 0.01)


def _sidecar_gpus(spec: GRPORunSpec, factor: float) -> int:
    """The GPUs for that many times the copies of the model that a sidecar has."""
    per_copy = spec.rollout.tensor_parallel
    copies = math.ceil(round(factor * spec.sidecar_gpus / per_copy, 2))
    return min(max(copies, 1), _MOST_GPUS // per_copy) * per_copy


def _more_samplers(spec: GRPORunSpec, span: Span, staleness: int) -> str | None:
    """None if no more would be used, or allowed."""
    busy = "The samplers cannot keep up."
    if spec.engine == "Pool":
        groups = _groups_under_way(spec, staleness)  # each stays on one server
        replicas = min(math.ceil(round(_load(span) * span.servers, 2)), groups, _MOST_REPLICAS)
        if replicas <= span.servers:
            return None
        return f"{busy} Set rollout.pool.replicas to {replicas}, and see that all run; {span.servers} did."
    if not spec.sidecar_gpus:
        return f"{busy} Give them more CPUs, in rollout.sidecar.resources."
    if (gpus := _sidecar_gpus(spec, _load(span))) <= spec.sidecar_gpus:
        return None
    return f"{busy} Set rollout.gpus to {gpus} if a node has room, or use engine Pool in a new run."


def _fewer_samplers(spec: GRPORunSpec, span: Span) -> str | None:
    """None if there cannot be fewer."""
    factor = _load(span) / _TARGET_LOAD
    if spec.engine == "Pool":
        replicas = min(max(math.ceil(round(factor * span.servers, 2)), 1), _MOST_REPLICAS)
        setting = f"rollout.pool.replicas to {replicas}" if replicas < span.servers else None
    else:
        gpus = _sidecar_gpus(spec, factor)
        setting = f"rollout.gpus to {gpus}" if gpus < spec.sidecar_gpus else None
    return setting and f"Fewer samplers would keep up. Set {setting}."


def _faster_trainer(span: Span) -> str:
    if span.share_of(span.updating) < 0.5:
        return "The trainer spends most of its time on saving and on sending weights, not on updates."
    times = min(1 / max(_load(span), 0.01), 10)
    return f"To use all of them, start a new run with about {times:.2g} times the trainer's GPUs."
