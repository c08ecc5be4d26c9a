"""The spec of a GRPORun, with the rules that span its parts."""

from typing import ClassVar

from pydantic import ByteSize, Field, TypeAdapter

from grpo_api.base import ApiModel, Problem, Rule
from grpo_api.benchmarks import MAX_BENCHMARKS, Benchmark
from grpo_api.envelope import AccessMode, Checkpoints, Logging, Restarts, Storage, Workers
from grpo_api.evaluation import Evaluation
from grpo_api.hub import Hub
from grpo_api.lifecycle import Health, ResumeFrom, Scheduling, Stalls
from grpo_api.rewards import Reward
from grpo_api.rollout import Engine, Rollout
from grpo_api.sandbox import Sandbox
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import Algorithm, Dataset, Dtype, Model, Training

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


class GRPORunSpec(ApiModel):
    """What to train, on what, and where."""

    model: Model = Field(description="The model that training starts from.")
    dataset: Dataset = Field(description="The prompts, and the columns that rewards read.")
    rewards: list[Reward] = Field(min_length=1, max_length=16, description="Rewards, summed by weight.")
    algorithm: Algorithm = Field(Algorithm(), description="GRPO and its variants, as TRL implements them.")
    training: Training = Field(Training(), description="The optimiser, the batch and the length of the run.")
    rollout: Rollout = Field(Rollout(), description="How completions are generated.")
    workers: Workers = Field(Workers(), description="The training pods, and the trainer's container.")
    sandbox: Sandbox = Field(Sandbox(), description="The router that runs programs for code rewards.")
    storage: Storage = Field(Storage(), description="The volume for checkpoints, exports and logs.")
    checkpoints: Checkpoints = Field(Checkpoints(), description="When the run saves, and how much it keeps.")
    restarts: Restarts = Field(Restarts(), description="What follows a crash.")
    stalls: Stalls = Field(Stalls(), description="What counts as a stall, and what follows.")
    health: Health = Field(Health(), description="What follows from the diagnosis of learning.")
    scheduling: Scheduling = Field(Scheduling(), description="Queues and gangs.")
    resume_from: ResumeFrom | None = Field(None, description="A checkpoint of another run to go on from.")
    suspend: bool = Field(False, description="Save, free every GPU, and wait until this is false again.")
    active_deadline_seconds: int | None = Field(
        None,
        ge=1,
        le=10**9,
        description="The run fails once its trainers have run this long, over all attempts.",
    )
    ttl_seconds_after_finished: int | None = Field(
        None,
        ge=0,
        le=10**9,
        description="Delete the run this long after it has finished. Its claim follows storage.",
    )
    hub: Hub = Field(Hub(), description="Publishing to the Hugging Face Hub, and reading from it.")
    benchmarks: list[Benchmark] = Field(
        [], max_length=MAX_BENCHMARKS, description="Tests of the starting model and of every export."
    )
    evaluation: Evaluation = Field(
        Evaluation(), description="How benchmarks run, and what follows from them."
    )
    logging: Logging = Field(Logging(), description="Where metrics and completions go.")
    trainer_args: TrainerArgs = Field(
        TrainerArgs(), description="Any other option of TRL's GRPOConfig, under TRL's own name."
    )

    rules: ClassVar = (
        Rule(
            f"self.algorithm.generations < 2 || (self.workers.nodes * {_PROCESSES}"
            f" * self.training.perDeviceBatchSize * {_PASSES}) % self.algorithm.generations == 0",
            "the batch (nodes x GPUs x perDeviceBatchSize x gradientAccumulationSteps) must divide by the "
            "generations; `grpo validate` names values that work",
            ".algorithm.generations",
        ),
        Rule(
            "self.workers.nodes == 1 || !has(self.storage.accessMode)"
            " || self.storage.accessMode == 'ReadWriteMany'",
            "several nodes share one volume, so it must be ReadWriteMany; use that, or one node",
            ".storage.accessMode",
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
            "self.workers.gpus > 0 || !has(self.model.attention)"
            " || self.model.attention != 'flash_attention_2'",
            "flash_attention_2 needs a GPU; use sdpa, or set workers.gpus",
            ".model.attention",
        ),
        Rule(
            "self.workers.gpus > 0 || !has(self.model.dtype) || self.model.dtype != 'float16'",
            "float16 needs a GPU; use float32, or set workers.gpus",
            ".model.dtype",
        ),
        Rule(
            f"self.rewards.all(a, self.rewards.exists_one(b, {_label('a')} == {_label('b')}))",
            "two rewards have the same name; tell them apart with alias",
            ".rewards",
        ),
        Rule(
            "self.benchmarks.all(a, self.benchmarks.exists_one(b,"
            " (has(a.alias) ? a.alias : a.name) == (has(b.alias) ? b.alias : b.name)))",
            "two benchmarks have the same name; tell them apart with alias",
            ".benchmarks",
        ),
        Rule(
            "!has(self.evaluation.bestBy)"
            " || self.benchmarks.exists(b, (has(b.alias) ? b.alias : b.name) == self.evaluation.bestBy)",
            "must be the alias of one of spec.benchmarks, or its name if it has none",
            ".evaluation.bestBy",
        ),
        Rule(
            "!has(self.evaluation.patience) || size(self.benchmarks) > 0",
            "stopping early needs scores; add a benchmark",
            ".evaluation.patience",
        ),
    )

    def problems(self) -> list[Problem]:
        has_sidecar, on_gpu = self.engine == "Sidecar", self.workers.gpus > 0
        vllm_devices = {
            "Sidecar": max(self.sidecar_gpus, 1),
            "Colocated": self.workers.processes_per_node,
            "Transformers": 1,
        }[self.engine]
        found = self.broken(
            self.algorithm.generations >= 2 and self.batch_size % self.algorithm.generations != 0,
            self.workers.nodes > 1 and self.access_mode != "ReadWriteMany",
            has_sidecar and on_gpu and self.sidecar_gpus == 0,
            not has_sidecar and bool(self.rollout.gpus),
            vllm_devices % self.rollout.tensor_parallel != 0,
            not on_gpu and self.model.attention == "flash_attention_2",
            not on_gpu and self.model.dtype == "float16",
            len({reward.label for reward in self.rewards}) < len(self.rewards),
            len({benchmark.label for benchmark in self.benchmarks}) < len(self.benchmarks),
            self.evaluation.best_by not in (None, *(benchmark.label for benchmark in self.benchmarks)),
            self.evaluation.patience is not None and not self.benchmarks,
        )
        return [
            Problem(p.field, self._uneven_batch()) if p.field == "algorithm.generations" else p for p in found
        ]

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
        """Completions generated at once, over all ranks."""
        return self.workers.world_size * self.training.per_device_batch_size * self._passes_per_generation

    @property
    def engine(self) -> Engine:
        return self.rollout.engine or ("Sidecar" if self.workers.gpus else "Transformers")

    @property
    def sidecar_gpus(self) -> int:
        if self.engine != "Sidecar":
            return 0
        return min(self.workers.gpus, 1) if self.rollout.gpus is None else self.rollout.gpus

    @property
    def sidecar_weights_bytes(self) -> int:
        size = self.rollout.sidecar.weights_size or ("32Gi" if self.workers.gpus else "2Gi")
        return int(TypeAdapter(ByteSize).validate_python(f"{size}B"))

    @property
    def dtype(self) -> Dtype:
        return self.model.dtype or ("bfloat16" if self.workers.gpus else "float32")

    @property
    def access_mode(self) -> AccessMode:
        return self.storage.access_mode or ("ReadWriteMany" if self.workers.nodes > 1 else "ReadWriteOnce")

    @property
    def max_sequence_tokens(self) -> int:
        return self.dataset.max_prompt_tokens + self.rollout.max_completion_tokens

    @property
    def runs_code(self) -> bool:
        return any(reward.runs_code for reward in self.rewards)

    @property
    def has_side_jobs(self) -> bool:
        """Then the operator decides when an export may go, and the trainer removes none."""
        return bool(self.hub.repo or self.benchmarks)

    @property
    def best_by(self) -> str | None:
        return self.evaluation.best_by or (self.benchmarks[0].label if self.benchmarks else None)

    def gpus_for(self, benchmark: Benchmark) -> int:
        default = 0 if benchmark.completions_path else self.evaluation.gpus
        return next(n for n in (benchmark.gpus, default, min(self.workers.gpus, 1)) if n is not None)
