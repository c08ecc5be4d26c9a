"""The fields of a GRPORun's spec, and the values that follow from them."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from pydantic import ByteSize, Field, PrivateAttr, TypeAdapter

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark, BenchmarkBase
from grpo_api.environments import Environment
from grpo_api.episodes import Episodes, Taskset, Workflow
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.mixture import MAX_SOURCES, MixtureSource, Tasks, taskset_of
from grpo_api.rewards import Reward
from grpo_api.rollout import Engine, Rollout
from grpo_api.tools import MAX_TOOLS, SESSION_TOOLS, Tool, ToolLimits
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Algorithm, Dataset, RowSource, Update


class GRPORunFields(LanguageRunSpec):
    """The base of `GRPORunSpec`, which adds the rules."""

    kind: ClassVar = "GRPORun"
    fixed_fields: ClassVar = (
        *LanguageRunSpec.fixed_fields,
        "rewards",
        "environment",
        "workflow",
        "tools",
        "toolUse.maxTurns",
        "toolUse.maxCallsPerTurn",
        "toolUse.maxTokens",
        "toolUse.maxOutputCharacters",
        "toolUse.successReward",
        "mixture",
        "episodes.groups",
        "episodes.updates",
        "episodes.advantages",
        "episodes.filter",
        "episodes.maskEndings",
        "algorithm",
        "rollout.engine",
        "rollout.maxCompletionTokens",
        "rollout.temperature",
        "rollout.topP",
        "rollout.topK",
        "rollout.minP",
        "rollout.repetitionPenalty",
    )

    dataset: Dataset | None = Field(None, description="The prompts, and the columns that rewards read.")
    rewards: list[Reward] = Field([], max_length=16, description="Rewards, summed by weight.")
    environment: Environment | None = Field(
        None, description="Instead of `dataset` and `rewards`: text environments to play, turn by turn."
    )
    workflow: Workflow | None = Field(None, description="What works on each row, in place of one completion.")
    tools: list[Tool] | None = Field(
        None,
        min_length=1,
        max_length=MAX_TOOLS,
        description="What the model may call while it works on a row. Its last reply is graded.",
    )
    tool_use: ToolLimits = Field(ToolLimits(), description="The limits of an episode with tools.")
    mixture: list[MixtureSource] | None = Field(
        None,
        min_length=1,
        max_length=MAX_SOURCES,
        description="Instead of `dataset`, `rewards`, `tools`, `environment` and `workflow`: several sources "
        "to train on at once, each with its own.",
    )
    episodes: Episodes = Field(
        Episodes(), description="The batches of a run with tools, an environment or a workflow."
    )
    algorithm: Algorithm = Field(Algorithm(), description="GRPO and its variants, as TRL defines them.")
    rollout: Rollout = Field(Rollout(), description="How completions are generated.")
    update: Update = Field(Update(), description="How the gradient is computed.")
    trainer_args: TrainerArgs = Field(
        TrainerArgs(), description="Further options, named as in TRL's GRPOConfig."
    )

    _is_of_mixture: bool = PrivateAttr(False)

    @property
    def _tasks(self) -> Sequence[Tasks]:
        """Those of each source."""
        return self.mixture or [self]

    def with_only(self, source: MixtureSource) -> Self:
        """The run as it would be with this source of its mixture alone."""
        limit = source.max_completion_tokens or self.rollout.max_completion_tokens
        alone = self.model_copy(
            update={
                "mixture": None,
                "dataset": source.dataset,
                "rewards": source.rewards,
                "environment": source.environment,
                "workflow": source.workflow,
                "tools": source.tools,
                "rollout": self.rollout.model_copy(update={"max_completion_tokens": limit}),
            }
        )
        alone._is_of_mixture = True
        return alone

    def for_benchmark(self, benchmark: BenchmarkBase) -> Self:
        name = benchmark.source if isinstance(benchmark, Benchmark) else None
        return next((self.with_only(source) for source in self.mixture or () if source.name == name), self)

    @property
    def datasets(self) -> Mapping[str, RowSource]:
        if self.mixture is None:
            return super().datasets
        return {source.name: source.dataset for source in self.mixture if source.dataset}

    def with_datasets(self, datasets: Mapping[str, RowSource]) -> Self:
        if self.mixture is None:
            return super().with_datasets(datasets)
        mixture = [each.model_copy(update={"dataset": datasets.get(each.name)}) for each in self.mixture]
        return self.model_copy(update={"mixture": mixture})

    @property
    def environments(self) -> list[Environment]:
        """Those of all sources."""
        return [tasks.environment for tasks in self._tasks if tasks.environment]

    @property
    def taskset(self) -> Taskset | None:
        """That of a run with one source."""
        return taskset_of(self)

    @property
    def all_tools(self) -> list[Tool]:
        """Those of all sources."""
        return [tool for tasks in self._tasks for tool in tasks.tools or ()]

    @property
    def plays_rows(self) -> bool:
        """Whether each row of the run's own data set is an episode, and not a single answer."""
        return bool(self.workflow or self.tools)

    @property
    def uses_sessions(self) -> bool:
        return (
            super().uses_sessions
            or any(tool.name in SESSION_TOOLS for tool in self.all_tools)
            or any(each.uses_sessions for each in self.environments)
            or any(reward.name == "end_state" for reward in self.training_rewards)
        )

    @property
    def end_state(self) -> Reward | None:
        """That reward, if the run's own rows are tasks for it."""
        return next((reward for reward in self.rewards if reward.name == "end_state"), None)

    @property
    def fewest_prompts(self) -> int:
        """The prompts that the data set must have. A source of a mixture need not fill a batch."""
        return 1 if self._is_of_mixture else self.batch_size // self.algorithm.generations

    @property
    def _passes_per_generation(self) -> int:
        return self.trainer_args.steps_per_generation or self.training.gradient_accumulation_steps

    @property
    def batch_size(self) -> int:
        """The number of episodes that are sampled together, over all ranks."""
        if self.has_episodes:
            return self.episodes.groups * self.algorithm.generations
        return self.workers.world_size * self.training.per_device_batch_size * self._passes_per_generation

    @property
    def has_episodes(self) -> bool:
        return any(tasks.environment or tasks.workflow or tasks.tools for tasks in self._tasks)

    @property
    def passes_per_batch(self) -> int:
        """The number of micro-batches that one batch feeds. A step on episodes counts as one."""
        passes = self.episodes.updates if self.has_episodes else self._passes_per_generation
        return passes * self.algorithm.iterations

    @property
    def cycle_steps(self) -> int:
        """The distance between the steps that end with their batch used up."""
        per_step = self.training.gradient_accumulation_steps
        return math.lcm(self.passes_per_batch, per_step) // per_step

    @property
    def batches(self) -> int:
        """The number of batches of episodes in the whole run, or 0 where the data decides it."""
        return math.ceil((self.training.max_steps or 0) / self.passes_per_batch)

    @property
    def data(self) -> Dataset:
        """The data set. Only a run with no environment and no mixture has one."""
        assert self.dataset
        return self.dataset

    @property
    def engine(self) -> Engine:
        return self.rollout.engine or ("Sidecar" if self.workers.gpus else "Transformers")

    @property
    def has_sidecar(self) -> bool:
        return self.engine == "Sidecar"

    @property
    def sidecar_gpus(self) -> int:
        if not self.has_sidecar:
            return 0
        return min(self.workers.gpus, 1) if self.rollout.gpus is None else self.rollout.gpus

    @property
    def pool_gpus(self) -> int:
        """The GPUs of each server of the pool."""
        if (pool := self.rollout.pool) is None:
            return 0
        return min(self.workers.gpus, 1) if pool.gpus is None else pool.gpus

    @property
    def total_gpus(self) -> int:
        return super().total_gpus + (self.rollout.pool.replicas * self.pool_gpus if self.rollout.pool else 0)

    @property
    def vllm_devices(self) -> int:
        """The number of devices that vLLM has in one pod. A CPU counts as one."""
        if self.engine == "Colocated":
            return self.workers.processes_per_node
        return self.sidecar_gpus or self.pool_gpus or 1

    @property
    def max_staleness(self) -> int:
        """The number of batches by which sampling may run ahead of training. In lockstep it is 0."""
        return (self.rollout.max_staleness or 1) if self.rollout.overlap else 0

    @property
    def sidecar_weights_bytes(self) -> int:
        """`weightsSize`, or else what a pod requests for weights that preflight has not measured."""
        size = self.rollout.sidecar.weights_size or ("32Gi" if self.workers.gpus else "2Gi")
        return int(TypeAdapter(ByteSize).validate_python(f"{size}B"))

    @property
    def max_prompt_tokens(self) -> int:
        if self.mixture:
            return max(self.with_only(source).max_prompt_tokens for source in self.mixture)
        return (self.environment or self.taskset or self.data).max_prompt_tokens

    @property
    def max_turn_prompt_tokens(self) -> int:
        """The longest prompt of any turn. With tools it outgrows that of a row."""
        return self.max_prompt_tokens + (self.tool_use.max_tokens if self.tools else 0)

    @property
    def max_sequence_tokens(self) -> int:
        if self.mixture:
            return max(self.with_only(source).max_sequence_tokens for source in self.mixture)
        return self.max_turn_prompt_tokens + self.rollout.max_completion_tokens

    @property
    def packs_updates(self) -> bool:
        """Whether `update.packed` is on, and no term of the loss needs TRL's own micro-batches."""
        given = self.trainer_args
        has_bonus = bool(given.entropy_coef or given.use_adaptive_entropy) and not self.has_episodes
        return self.update.packed and given.top_entropy_quantile in (None, 1) and not has_bonus

    @property
    def pass_tokens(self) -> int:
        """The most tokens that one packed micro-batch may hold."""
        padded = self.training.per_device_batch_size * self.max_sequence_tokens
        return self.update.max_tokens or min(padded, 16384 if self.workers.gpus else 1024)

    @property
    def training_rewards(self) -> list[Reward]:
        return [reward for tasks in self._tasks for reward in tasks.rewards]

    @property
    def config_maps(self) -> list[str]:
        of_workflows = (tasks.workflow.config_map for tasks in self._tasks if tasks.workflow)
        of_environments = (name for environment in self.environments for name in environment.config_maps)
        of_tools = (tool.config_map for tool in self.all_tools)
        return [*super().config_maps, *filter(None, (*of_workflows, *of_tools)), *of_environments]

    @property
    def held_out_defaults(self) -> Json:
        return {
            "max_completion_tokens": self.rollout.max_completion_tokens,
            "prompt_column": self.dataset.prompt_column if self.dataset else "prompt",
        }
