"""The spec of a GRPORun, with the rules that span its parts."""

import math
from typing import ClassVar

from pydantic import ByteSize, Field, TypeAdapter

from grpo_api import episode_rules, grpo_modes
from grpo_api.base import Json, Problem, Rule
from grpo_api.environments import Environment
from grpo_api.episodes import Episodes, Workflow
from grpo_api.language_spec import LanguageRunSpec, sandbox_mode
from grpo_api.rewards import CODE_REWARDS, Reward
from grpo_api.rollout import Engine, Rollout
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Algorithm, Dataset, Update

_HAS_SIDECAR = "(has(self.rollout.engine) ? self.rollout.engine == 'Sidecar' : self.workers.gpus > 0)"
_IS_COLOCATED = "(has(self.rollout.engine) && self.rollout.engine == 'Colocated')"
_PROCESSES = "(self.workers.gpus > 0 ? self.workers.gpus : 1)"
_SIDECAR_GPUS = "(has(self.rollout.gpus) && self.rollout.gpus > 0 ? self.rollout.gpus : 1)"
_PASSES = (
    "(has(self.trainerArgs.steps_per_generation) ? self.trainerArgs.steps_per_generation"
    " : self.training.gradientAccumulationSteps)"
)


def _label(reward: str) -> str:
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
        Rule(
            f"{episode_rules.PLAYS} || self.algorithm.generations < 2 || (self.workers.nodes * {_PROCESSES}"
            f" * self.training.perDeviceBatchSize * {_PASSES}) % self.algorithm.generations == 0",
            "the batch (nodes x GPUs x perDeviceBatchSize x gradientAccumulationSteps) must divide by the "
            "generations; `grpo validate` names values that work",
            ".algorithm.generations",
        ),
        Rule(
            f"!{_HAS_SIDECAR} || self.workers.gpus == 0 || !has(self.rollout.gpus) || self.rollout.gpus > 0",
            "the trainer has GPUs, so its sidecar needs at least 1 of its own; set 1 or more, or use engine "
            "Colocated to share the trainer's",
            ".rollout.gpus",
        ),
        Rule(
            f"{_HAS_SIDECAR} || !has(self.rollout.gpus) || self.rollout.gpus == 0",
            "only the Sidecar engine has GPUs of its own; remove this, or set engine to Sidecar",
            ".rollout.gpus",
        ),
        Rule(
            f"({_HAS_SIDECAR} ? {_SIDECAR_GPUS} : {_IS_COLOCATED} ? {_PROCESSES} : 1)"
            " % self.rollout.tensorParallel == 0",
            "must divide the GPUs that vLLM has in a pod: rollout.gpus, or workers.gpus when Colocated",
            ".rollout.tensorParallel",
        ),
        Rule(
            f"self.rewards.all(a, self.rewards.exists_one(b, {_label('a')} == {_label('b')}))",
            "two rewards have the same name; tell them apart with alias",
            ".rewards",
        ),
        Rule(
            f"!self.rollout.overlap || {_HAS_SIDECAR}",
            "only a sidecar can generate during the update; set engine to Sidecar, or remove this",
            ".rollout.overlap",
        ),
        Rule(
            "!self.rollout.overlap || !has(self.trainerArgs.vllm_importance_sampling_correction)"
            " || self.trainerArgs.vllm_importance_sampling_correction",
            "completions of older weights need the correction; remove "
            "trainerArgs.vllm_importance_sampling_correction",
            ".rollout.overlap",
        ),
        *episode_rules.RULES,
    )
    modes: ClassVar = (
        *LanguageRunSpec.modes,
        *grpo_modes.MODES,
        sandbox_mode(f"self.rewards.exists(r, r.name in {list(CODE_REWARDS)})"),
    )

    def problems(self) -> list[Problem]:
        return [
            Problem(found.field, self._uneven_batch()) if found.field == "algorithm.generations" else found
            for found in super().problems()
        ]

    def _verdicts(self) -> tuple[bool, ...]:
        vllm_devices = {
            "Sidecar": max(self.sidecar_gpus, 1),
            "Colocated": self.workers.processes_per_node,
            "Transformers": 1,
        }[self.engine]
        return (
            *super()._verdicts(),
            self.algorithm.generations >= 2 and self.batch_size % self.algorithm.generations != 0,
            self.has_sidecar and self.workers.gpus > 0 and self.sidecar_gpus == 0,
            not self.has_sidecar and bool(self.rollout.gpus),
            vllm_devices % self.rollout.tensor_parallel != 0,
            len({reward.label for reward in self.rewards}) < len(self.rewards),
            self.rollout.overlap and not self.has_sidecar,
            self.rollout.overlap and self.trainer_args.vllm_importance_sampling_correction is False,
            *episode_rules.verdicts(self),
        )

    def _uneven_batch(self) -> str:
        generations, passes = self.algorithm.generations, self._passes_per_generation
        per_pass = self.batch_size // passes
        knob = (
            "trainerArgs.steps_per_generation"
            if self.trainer_args.steps_per_generation
            else "training.gradientAccumulationSteps"
        )

        def nearest(values: list[int], to: int) -> str:
            return " or ".join(map(str, sorted(sorted(values, key=lambda value: abs(value - to))[:3])))

        fitting = [n for n in range(1, passes + 3 * generations) if per_pass * n % generations == 0]
        divisors = [n for n in range(2, 1025) if self.batch_size % n == 0]
        fixes = [f"generations to {nearest(divisors, generations)}"] if divisors else []
        return (
            f"the batch of {self.batch_size} ({self.workers.world_size} processes x "
            f"{self.training.per_device_batch_size} a pass x {passes} passes) must divide by the generations "
            f"({generations}); set {', or '.join([*fixes, f'{knob} to {nearest(fitting, passes)}'])}"
        )

    @property
    def _passes_per_generation(self) -> int:
        return self.trainer_args.steps_per_generation or self.training.gradient_accumulation_steps

    @property
    def batch_size(self) -> int:
        """Completions generated at once, or episodes played, over all ranks."""
        if self.has_episodes:
            return self.episodes.groups * self.algorithm.generations
        return self.workers.world_size * self.training.per_device_batch_size * self._passes_per_generation

    @property
    def has_episodes(self) -> bool:
        return bool(self.environment or self.workflow)

    @property
    def passes_per_batch(self) -> int:
        """Micro-batches that one batch feeds. An update of episodes counts as one."""
        passes = self.episodes.updates if self.has_episodes else self._passes_per_generation
        return passes * self.algorithm.iterations

    @property
    def cycle_steps(self) -> int:
        """The distance between the steps that end with their batch used up."""
        per_step = self.training.gradient_accumulation_steps
        return math.lcm(self.passes_per_batch, per_step) // per_step

    @property
    def batches(self) -> int:
        """Of episodes, in the whole run. 0 where the data decides."""
        return math.ceil((self.training.max_steps or 0) / self.passes_per_batch)

    @property
    def data(self) -> Dataset:
        """Of a run that has no environment."""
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
        """The budget of one packed pass."""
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
