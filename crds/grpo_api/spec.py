"""The spec of a GRPORun, with the rules that span its parts."""

import math
from typing import ClassVar

from pydantic import ByteSize, Field, TypeAdapter

from grpo_api.base import Json, Rule
from grpo_api.environments import Environment
from grpo_api.episodes import NOT_FOR_EPISODES, Episodes, Workflow
from grpo_api.grpo_modes import HAS_EPISODES, MODES
from grpo_api.language_spec import LanguageRunSpec, sandbox_mode
from grpo_api.rewards import CODE_REWARDS, Reward
from grpo_api.rollout import Engine, Rollout
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Algorithm, Dataset, Update

_GRADED_WORKFLOWS = ("single_turn", "multi_turn")

# Parts of the rules, in CEL.
_HAS_SIDECAR = "(has(self.rollout.engine) ? self.rollout.engine == 'Sidecar' : self.workers.gpus > 0)"
_IS_COLOCATED = "(has(self.rollout.engine) && self.rollout.engine == 'Colocated')"
_PROCESSES = "(self.workers.gpus > 0 ? self.workers.gpus : 1)"
_SIDECAR_GPUS = "(has(self.rollout.gpus) && self.rollout.gpus > 0 ? self.rollout.gpus : 1)"
_PASSES = (
    "(has(self.trainerArgs.steps_per_generation) ? self.trainerArgs.steps_per_generation"
    " : self.training.gradientAccumulationSteps)"
)


def _cel_label(reward: str) -> str:
    """The CEL for `Reward.label`, given the name of a variable that holds a reward."""
    function = f"{reward}.__function__"
    return (
        f"(has({reward}.alias) ? {reward}.alias"
        f" : has({function}) ? {function}.find('[A-Za-z0-9_]+$') : {reward}.name)"
    )


class GRPORunSpec(LanguageRunSpec):
    """What to train, on what, and where."""

    kind: ClassVar = "GRPORun"
    fixed_fields: ClassVar = (
        *LanguageRunSpec.fixed_fields,
        "rewards",
        "environment",
        "workflow",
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
    episodes: Episodes = Field(Episodes(), description="The batches of an environment or a workflow.")
    algorithm: Algorithm = Field(Algorithm(), description="GRPO and its variants, as TRL implements them.")
    rollout: Rollout = Field(Rollout(), description="How completions are generated.")
    update: Update = Field(Update(), description="How the gradient is computed.")
    trainer_args: TrainerArgs = Field(
        TrainerArgs(), description="Any other option of TRL's GRPOConfig, under TRL's own name."
    )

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
            message="only the Sidecar engine has GPUs of its own; remove this, or set engine to Sidecar",
            field="rollout.gpus",
        ),
        Rule["GRPORunSpec"](
            cel=f"({_HAS_SIDECAR} ? {_SIDECAR_GPUS} : {_IS_COLOCATED} ? {_PROCESSES} : 1)"
            " % self.rollout.tensorParallel == 0",
            is_broken=lambda spec: spec._vllm_devices % spec.rollout.tensor_parallel != 0,
            message="must divide the GPUs that vLLM has in a pod: "
            "rollout.gpus, or workers.gpus when Colocated",
            field="rollout.tensorParallel",
        ),
        Rule["GRPORunSpec"](
            cel=f"self.rewards.all(a, self.rewards.exists_one(b, {_cel_label('a')} == {_cel_label('b')}))",
            is_broken=lambda spec: len({reward.label for reward in spec.rewards}) < len(spec.rewards),
            message="two rewards have the same name; tell them apart with alias",
            field="rewards",
        ),
        Rule["GRPORunSpec"](
            cel=f"!self.rollout.overlap || {_HAS_SIDECAR}",
            is_broken=lambda spec: spec.rollout.overlap and not spec.has_sidecar,
            message="only a sidecar can generate during the update; set engine to Sidecar, or remove this",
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
        # The rest tie the data, the rewards, the environment and the workflow to the other parts.
        Rule["GRPORunSpec"](
            cel="has(self.dataset) || has(self.environment)",
            is_broken=lambda spec: not (spec.dataset or spec.environment),
            message="is required, unless the run plays an environment: a Hub id in name, or a file in path",
            field="dataset",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.environment)"
            " || !(has(self.dataset) || has(self.workflow) || size(self.rewards) > 0)",
            is_broken=lambda spec: bool(spec.environment and (spec.dataset or spec.workflow or spec.rewards)),
            message="an environment makes its own puzzles and rewards; remove dataset, rewards and workflow",
            field="environment",
        ),
        Rule["GRPORunSpec"](
            cel=f"size(self.rewards) > 0 || has(self.environment)"
            f" || (has(self.workflow) && !(self.workflow.name in {list(_GRADED_WORKFLOWS)}))",
            is_broken=lambda spec: (
                not (spec.rewards or spec.environment)
                and (spec.workflow is None or spec.workflow.name in _GRADED_WORKFLOWS)
            ),
            message="at least 1 is required, such as {name: accuracy}",
            field="rewards",
        ),
        Rule["GRPORunSpec"](
            cel="size(self.rewards) == 0 || !has(self.workflow) || self.workflow.name != 'solver_judge'",
            is_broken=lambda spec: bool(
                spec.rewards and spec.workflow and spec.workflow.name == "solver_judge"
            ),
            message="solver_judge has the countdown reward built in; remove these",
            field="rewards",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.workflow) || self.rewards.all(r, r.name != 'length')",
            is_broken=lambda spec: (
                spec.workflow is not None and any(reward.name == "length" for reward in spec.rewards)
            ),
            message="length compares the completions of a group, and an episode is graded alone; use cosine",
            field="rewards",
        ),
        Rule["GRPORunSpec"](
            cel="!has(self.environment) || has(self.training.maxSteps)",
            is_broken=lambda spec: spec.environment is not None and spec.training.max_steps is None,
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
            "use the Sidecar engine",
            field="rollout.tensorParallel",
        ),
        Rule["GRPORunSpec"](
            cel="self.benchmarks.all(b, b.name != 'environment'"
            " || has(b.environment) || has(self.environment))",
            is_broken=lambda spec: (
                spec.environment is None
                and any(each.name == "environment" and each.environment is None for each in spec.benchmarks)
            ),
            message="the run has no environment, so the benchmark needs one of its own",
            field="benchmarks",
        ),
        Rule["GRPORunSpec"](
            cel="self.benchmarks.all(b, b.name != 'workflow'"
            " || (has(self.workflow) && (!has(b.split) || (has(self.dataset) && has(self.dataset.name)))))",
            is_broken=lambda spec: any(
                each.name == "workflow"
                and (spec.workflow is None or (each.split is not None and not spec._has_hub_dataset))
                for each in spec.benchmarks
            ),
            message="the benchmark workflow needs spec.workflow, and its split needs a data set on the Hub",
            field="benchmarks",
        ),
    )
    modes: ClassVar = (
        *LanguageRunSpec.modes,
        *MODES,
        sandbox_mode(f"self.rewards.exists(r, r.name in {list(CODE_REWARDS)})"),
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

        def nearest(values: list[int], to: int) -> str:
            return " or ".join(map(str, sorted(sorted(values, key=lambda value: abs(value - to))[:3])))

        fitting = [n for n in range(1, passes + 3 * generations) if per_pass * n % generations == 0]
        divisors = [n for n in range(2, 1025) if self.batch_size % n == 0]
        fixes = [f"generations to {nearest(divisors, generations)}"] if divisors else []
        fixes.append(f"{passes_field} to {nearest(fitting, passes)}")
        return (
            f"the batch of {self.batch_size} ({self.workers.world_size} processes x "
            f"{self.training.per_device_batch_size} a pass x {passes} passes) must divide by the generations "
            f"({generations}); set {', or '.join(fixes)}"
        )

    @property
    def _vllm_devices(self) -> int:
        """The number of devices that vLLM has in one pod. A CPU counts as one."""
        if self.engine == "Sidecar":
            return max(self.sidecar_gpus, 1)
        return self.workers.processes_per_node if self.engine == "Colocated" else 1

    @property
    def _has_hub_dataset(self) -> bool:
        return self.dataset is not None and self.dataset.name is not None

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
        return bool(self.environment or self.workflow)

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
        """The data set. Only a run with no environment has one."""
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
    def sidecar_weights_bytes(self) -> int:
        size = self.rollout.sidecar.weights_size or ("32Gi" if self.workers.gpus else "2Gi")
        return int(TypeAdapter(ByteSize).validate_python(f"{size}B"))

    @property
    def max_prompt_tokens(self) -> int:
        return (self.environment or self.data).max_prompt_tokens

    @property
    def max_sequence_tokens(self) -> int:
        return self.max_prompt_tokens + self.rollout.max_completion_tokens

    @property
    def pass_tokens(self) -> int:
        """The most tokens that one packed micro-batch may hold."""
        padded = self.training.per_device_batch_size * self.max_sequence_tokens
        return self.update.max_tokens or min(padded, 16384 if self.workers.gpus else 1024)

    @property
    def training_rewards(self) -> list[Reward]:
        return self.rewards

    @property
    def config_maps(self) -> list[str]:
        own = [self.workflow.config_map] if self.workflow and self.workflow.config_map else []
        return [*super().config_maps, *own, *(self.environment.config_maps if self.environment else ())]

    @property
    def held_out_defaults(self) -> Json:
        return {
            "max_completion_tokens": self.rollout.max_completion_tokens,
            "prompt_column": self.dataset.prompt_column if self.dataset else "prompt",
        }
