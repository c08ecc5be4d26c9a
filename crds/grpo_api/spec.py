"""The spec of a GRPORun: the rules that span its parts."""

from dataclasses import replace
from typing import Any, ClassVar

from grpo_api.base import Rule
from grpo_api.benchmarks import PLAYED, Benchmark
from grpo_api.context_rules import needs_packing
from grpo_api.divisors import divisors, nearest
from grpo_api.environments import needs_sessions
from grpo_api.episodes import NOT_FOR_EPISODES
from grpo_api.grpo_fields import GRPORunFields
from grpo_api.grpo_modes import HAS_EPISODES, MODES, POOL_GPUS, in_any_source
from grpo_api.language_spec import LanguageRunSpec, sandbox_mode
from grpo_api.mixture import HAS_TASKSET, TASK_RULES
from grpo_api.rewards import CODE_REWARDS
from grpo_api.tools import SESSION_TOOLS

# Parts of the rules, in CEL.
_HAS_SIDECAR = "(has(self.rollout.engine) ? self.rollout.engine == 'Sidecar' : self.workers.gpus > 0)"
_IS_COLOCATED = "(has(self.rollout.engine) && self.rollout.engine == 'Colocated')"
_IS_POOL = "(has(self.rollout.engine) && self.rollout.engine == 'Pool')"
_PROCESSES = "(self.workers.gpus > 0 ? self.workers.gpus : 1)"
_SIDECAR_GPUS = "(has(self.rollout.gpus) && self.rollout.gpus > 0 ? self.rollout.gpus : 1)"
_PASSES = (
    "(has(self.trainerArgs.steps_per_generation) ? self.trainerArgs.steps_per_generation"
    " : self.training.gradientAccumulationSteps)"
)
_OPENS_SESSIONS = in_any_source(
    f"(has({{0}}.tools) && {{0}}.tools.exists(t, t.name in {list(SESSION_TOOLS)})) || {needs_sessions('{0}')}"
    " || {0}.rewards.exists(r, r.name == 'end_state')"
)


def _of_benchmarks_source(condition: str) -> str:
    """The CEL that says that a condition holds for the source of the benchmark `b`. `{0}` stands for it."""
    of_mixture = f"self.mixture.exists(s, s.name == b.source && {condition.format('s')})"
    return f"(has(self.mixture) ? has(b.source) && {of_mixture} : {condition.format('self')})"


def _unless_mixed(rule: Rule[Any]) -> Rule["GRPORunSpec"]:
    """In a mixture, each source is held to the rule instead."""
    return replace(
        rule,
        cel=f"has(self.mixture) || ({rule.cel})",
        is_broken=lambda spec: spec.mixture is None and rule.is_broken(spec),
    )


class GRPORunSpec(GRPORunFields):
    """What to train, on what, and where."""

    rules: ClassVar = (
        *LanguageRunSpec.rules,
        Rule["GRPORunSpec"](
            cel=f"{HAS_EPISODES} || self.algorithm.generations < 2 || (self.workers.nodes * {_PROCESSES}"
            f" * self.training.perDeviceBatchSize * {_PASSES}) % self.algorithm.generations == 0",
            is_broken=lambda spec: (
                spec.algorithm.generations >= 2 and spec.batch_size % spec.algorithm.generations != 0
            ),
            message="the batch (nodes x GPUs x perDeviceBatchSize x gradientAccumulationSteps) must divide "
            "by the generations; `grpo validate` names values that work",
            field="algorithm.generations",
            explain=lambda spec, _: spec._uneven_batch_message(),
        ),
        Rule["GRPORunSpec"](
            cel=f"!{_HAS_SIDECAR} || self.workers.gpus == 0 || !has(self.rollout.gpus)"
            " || self.rollout.gpus > 0",
            is_broken=lambda spec: spec.has_sidecar and spec.workers.gpus > 0 and spec.sidecar_gpus == 0,
            message="the trainer has GPUs, so its sidecar needs at least 1 of its own; set 1 or more, or use "
            "engine Colocated to share the trainer's",
            field="rollout.gpus",
        ),
        Rule["GRPORunSpec"](
            cel=f"{_HAS_SIDECAR} || !has(self.rollout.gpus) || self.rollout.gpus == 0",
            is_broken=lambda spec: not spec.has_sidecar and bool(spec.rollout.gpus),
            message="only the Sidecar engine takes this, and a pool's GPUs are pool.gpus; remove it, or set "
            "engine to Sidecar",
            field="rollout.gpus",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{_IS_POOL} || has(self.rollout.pool)",
            is_broken=lambda spec: spec.engine == "Pool" and spec.rollout.pool is None,
            message="the Pool engine needs servers; set pool.replicas to 1 or more",
            field="rollout.pool",
        ),
        Rule["GRPORunSpec"](
            cel=f"!has(self.rollout.pool) || self.workers.gpus == 0 || {POOL_GPUS} > 0",
            is_broken=lambda spec: bool(spec.rollout.pool and spec.workers.gpus and not spec.pool_gpus),
            message="the trainer has GPUs, so each server needs at least 1; set 1 or more, or use engine "
            "Colocated to share the trainer's",
            field="rollout.pool.gpus",
        ),
        Rule["GRPORunSpec"](
            cel=f"!has(self.rollout.pool) || {POOL_GPUS} > 0"
            " || !(has(self.rollout.pool.gpuResourceName) || has(self.rollout.pool.gpuMemory))",
            is_broken=lambda spec: bool(
                (pool := spec.rollout.pool)
                and not spec.pool_gpus
                and (pool.gpu_resource_name or pool.gpu_memory)
            ),
            message="gpuResourceName and gpuMemory describe the servers' GPUs; set this to 1 or more, or "
            "remove them",
            field="rollout.pool.gpus",
        ),
        Rule["GRPORunSpec"](
            cel=f"({_HAS_SIDECAR} ? {_SIDECAR_GPUS} : {_IS_COLOCATED} ? {_PROCESSES}"
            f" : {POOL_GPUS} > 0 ? {POOL_GPUS} : 1) % self.rollout.tensorParallel == 0",
            is_broken=lambda spec: spec.vllm_devices % spec.rollout.tensor_parallel != 0,
            message="must divide the GPUs that vLLM has in a pod: "
            "rollout.gpus, rollout.pool.gpus, or workers.gpus when Colocated",
            field="rollout.tensorParallel",
        ),
        Rule["GRPORunSpec"](
            cel=f"!self.rollout.overlap || {_HAS_SIDECAR} || {_IS_POOL}",
            is_broken=lambda spec: spec.rollout.overlap and spec.engine not in ("Sidecar", "Pool"),
            message="only a sidecar or a pool can generate during the update; set engine to Sidecar or Pool, "
            "or remove this",
            field="rollout.overlap",
        ),
        Rule["GRPORunSpec"](
            cel="!self.rollout.overlap || !has(self.trainerArgs.vllm_importance_sampling_correction)"
            " || self.trainerArgs.vllm_importance_sampling_correction",
            is_broken=lambda spec: (
                spec.rollout.overlap and spec.trainer_args.vllm_importance_sampling_correction is False
            ),
            message="completions of older weights need the correction; remove "
            "trainerArgs.vllm_importance_sampling_correction",
            field="rollout.overlap",
        ),
        needs_packing(HAS_EPISODES),
        # The rest tie the data, the rewards, the environment and the workflow to the other parts.
        *map(_unless_mixed, TASK_RULES),
        Rule["GRPORunSpec"](
            cel="!has(self.mixture) || !(has(self.dataset) || has(self.environment) || has(self.workflow)"
            " || has(self.tools) || size(self.rewards) > 0)",
            is_broken=lambda spec: bool(
                spec.mixture and (spec.dataset or spec.environment or spec.plays_rows or spec.rewards)
            ),
            message="each source has its own dataset, rewards, tools, environment and workflow; move the "
            "run's into a source",
            field="mixture",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.mixture) || self.mixture.all(a, self.mixture.exists_one(b, a.name == b.name))",
            is_broken=lambda spec: len({each.name for each in spec.mixture or ()}) < len(spec.mixture or ()),
            message="two sources have the same name; rename one",
            field="mixture",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.mixture) || self.mixture.all(s, !has(s.maxCompletionTokens)"
            " || s.maxCompletionTokens <= self.rollout.maxCompletionTokens)",
            is_broken=lambda spec: bool(spec._sources_over_the_limit),
            message="a source's maxCompletionTokens must not exceed rollout.maxCompletionTokens; raise that "
            "to the longest of any source",
            field="mixture",
            python_field=lambda spec: f"mixture[{spec._sources_over_the_limit[0]}].maxCompletionTokens",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{in_any_source('has({0}.environment)')} || has(self.training.maxSteps)",
            is_broken=lambda spec: bool(spec.environments) and spec.training.max_steps is None,
            message="an environment never runs out of puzzles, so the run needs this to end",
            field="training.maxSteps",
        ),
        Rule["GRPORunSpec"](
            cel=f"{HAS_EPISODES} || !has(self.algorithm.dynamicSampling)"
            " || self.algorithm.dynamicSampling.needs == 'UnequalRewards'",
            is_broken=lambda spec: (
                not spec.has_episodes
                and spec.algorithm.dynamic_sampling is not None
                and spec.algorithm.dynamic_sampling.needs != "UnequalRewards"
            ),
            message="only the episodes of an environment or a workflow succeed or fail; remove needs",
            field="algorithm.dynamicSampling",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{HAS_EPISODES} || self.training.gradientAccumulationSteps == 1",
            is_broken=lambda spec: spec.has_episodes and spec.training.gradient_accumulation_steps != 1,
            message="an update takes all its sequences, however many; "
            "size it with episodes.groups and episodes.updates",
            field="training.gradientAccumulationSteps",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{HAS_EPISODES} || self.algorithm.scaleRewards == 'group'",
            is_broken=lambda spec: spec.has_episodes and spec.algorithm.scale_rewards != "group",
            message="episodes are scaled as episodes.advantages says; remove this",
            field="algorithm.scaleRewards",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{HAS_EPISODES}"
            f" || !({' || '.join(f'has(self.trainerArgs.{name})' for name in NOT_FOR_EPISODES)})",
            is_broken=lambda spec: (
                spec.has_episodes
                and any(getattr(spec.trainer_args, name) is not None for name in NOT_FOR_EPISODES)
            ),
            message=f"episodes take none of {', '.join(NOT_FOR_EPISODES)}; remove them",
            field="trainerArgs",
        ),
        Rule["GRPORunSpec"](
            cel=f"!{HAS_EPISODES} || !has(self.rollout.engine) || self.rollout.engine != 'Colocated'"
            " || self.rollout.tensorParallel == 1",
            is_broken=lambda spec: (
                spec.has_episodes and spec.engine == "Colocated" and spec.rollout.tensor_parallel > 1
            ),
            message="ranks that share a Colocated vLLM cannot play episodes at their own pace; "
            "use the Sidecar or the Pool engine",
            field="rollout.tensorParallel",
        ),
        Rule["GRPORunSpec"](
            cel="self.benchmarks.all(b, !has(b.source)"
            " || (has(self.mixture) && self.mixture.exists(s, s.name == b.source)))",
            is_broken=lambda spec: any(
                each.source not in (None, *(source.name for source in spec.mixture or ()))
                for each in spec.benchmarks
            ),
            message="a benchmark's source must be the name of a source in spec.mixture",
            field="benchmarks",
        ),
        Rule["GRPORunSpec"](
            cel="self.benchmarks.all(b, b.name != 'environment'"
            f" || has(b.environment) || {_of_benchmarks_source('has({0}.environment)')})",
            is_broken=lambda spec: any(
                each.name == "environment" and not (each.environment or spec.for_benchmark(each).environment)
                for each in spec.benchmarks
            ),
            message="the run has no environment, so the benchmark needs one of its own; in a mixture, its "
            "source can name a source that has one",
            field="benchmarks",
        ),
        Rule["GRPORunSpec"](
            cel="self.benchmarks.all(b, b.name != 'workflow' || "
            + _of_benchmarks_source(
                f"({HAS_TASKSET} ? has(b.split) && !has(b.systemPrompt)"
                " : (has({0}.workflow) || has({0}.tools))"
                " && (!has(b.split) || (has({0}.dataset) && has({0}.dataset.name))))"
            )
            + ")",
            is_broken=lambda spec: any(
                each.name == "workflow" and not spec.for_benchmark(each)._has_workflow_for(each)
                for each in spec.benchmarks
            ),
            message="the benchmark workflow needs spec.workflow or spec.tools, and its split needs a data "
            "set on the Hub; a task set takes a split, and no path or systemPrompt; in a mixture, its source "
            "must name a source that has them",
            field="benchmarks",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.mixture) || !self.mixture.exists(s, has(s.dataset) && has(s.dataset.systemPrompt))"
            " || self.benchmarks.all(b, b.name in ['environment', 'workflow'] || has(b.source)"
            " || has(b.systemPrompt))",
            is_broken=lambda spec: (
                any(each.dataset and each.dataset.system_prompt is not None for each in spec.mixture or ())
                and any(
                    each.name not in PLAYED and each.source is None and each.system_prompt is None
                    for each in spec.benchmarks
                )
            ),
            message="a source trains with a system prompt, so say which each benchmark gets: set its source, "
            "or its systemPrompt, which may be empty",
            field="benchmarks",
        ),
        # With sandbox.sessions, the sandbox's own rule says so.
        Rule["GRPORunSpec"](
            cel="self.sandbox.provider != 'E2B' || has(self.sandbox.sessions)"
            " || 2 * self.sandbox.replicas <= self.sandbox.e2b.maxConcurrent"
            f" || !(has(self.sandbox.pods) || {_OPENS_SESSIONS})",
            is_broken=lambda spec: (
                spec.sandbox.provider == "E2B"
                and spec.sandbox.sessions is None
                and 2 * spec.sandbox.replicas > spec.sandbox.e2b.max_concurrent
                and spec.uses_sessions
            ),
            message="episodes open sessions, as with the tools python and shell, so each replica needs two "
            "sandboxes, one of them for grading; lower replicas or raise e2b.maxConcurrent",
            field="sandbox.replicas",
        ),
    )
    modes: ClassVar = (
        *LanguageRunSpec.modes,
        *MODES,
        sandbox_mode(
            in_any_source(f"{{0}}.rewards.exists(r, r.name in {list(CODE_REWARDS)})"),
            _OPENS_SESSIONS,
        ),
    )

    def _uneven_batch_message(self) -> str:
        """Says why the batch does not divide into groups, and which nearby values would."""
        generations, passes = self.algorithm.generations, self._passes_per_generation
        per_pass = self.batch_size // passes
        passes_field = (
            "trainerArgs.steps_per_generation"
            if self.trainer_args.steps_per_generation
            else "training.gradientAccumulationSteps"
        )
        fitting = [n for n in range(1, passes + 3 * generations) if per_pass * n % generations == 0]
        sizes = [n for n in divisors(self.batch_size) if 2 <= n <= 1024]
        fixes = [f"generations to {nearest(sizes, generations)}"] if sizes else []
        fixes.append(f"{passes_field} to {nearest(fitting, passes)}")
        return (
            f"the batch of {self.batch_size} ({self.workers.world_size} processes x "
            f"{passes} micro-batches of {per_pass}) must divide by the generations "
            f"({generations}); set {', or '.join(fixes)}"
        )

    def _has_workflow_for(self, benchmark: Benchmark) -> bool:
        if self.taskset:
            return benchmark.split is not None and benchmark.system_prompt is None
        has_hub_dataset = self.dataset is not None and self.dataset.name is not None
        return self.plays_rows and (benchmark.split is None or has_hub_dataset)

    @property
    def _sources_over_the_limit(self) -> list[int]:
        limits = (source.max_completion_tokens or 0 for source in self.mixture or ())
        return [at for at, limit in enumerate(limits) if limit > self.rollout.max_completion_tokens]
