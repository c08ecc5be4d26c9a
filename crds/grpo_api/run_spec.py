"""What the specs of all kinds of run share. The operator reads little else of them."""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Self

from pydantic import Field

from grpo_api.base import ApiModel, Rule, Rules
from grpo_api.benchmarks import PLAYED, Benchmark, BenchmarkBase
from grpo_api.envelope import AccessMode, Checkpoints, Logging, Restarts, Storage, Workers
from grpo_api.environments import Environment, Game
from grpo_api.evaluation import Evaluation
from grpo_api.hub import Hub
from grpo_api.lifecycle import Health, ResumeFrom, Scheduling, Stalls
from grpo_api.modes import Mode
from grpo_api.object_storage import is_url
from grpo_api.preflight import Preflight
from grpo_api.rewards import Reward
from grpo_api.service_keys import KeyRef, key_refs
from grpo_api.tools import Tool
from grpo_api.training import Dtype, ModelSource, RowSource, Steps


class RunSpec(ApiModel):
    kind: ClassVar[str]
    # A checkpoint continues only the training that wrote it.
    fixed_fields: ClassVar[tuple[str, ...]] = (
        "model",
        "dataset",
        "training",
        "storage",
        "resumeFrom",
        "benchmarks",
        "evaluation.bestBy",
        "workers.nodes",
        "workers.gpus",
    )

    model: ModelSource
    dataset: RowSource | None
    training: Steps
    workers: Workers = Field(Workers(), description="The training pods, and the trainer's container.")
    storage: Storage = Field(Storage(), description="Where checkpoints, exports and logs are kept.")
    checkpoints: Checkpoints = Field(Checkpoints(), description="When the run saves, and how much it keeps.")
    preflight: Preflight = Field(Preflight(), description="The checks before the first attempt.")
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
    benchmarks: Sequence[BenchmarkBase]
    evaluation: Evaluation = Field(
        Evaluation(), description="How benchmarks run, and what follows from them."
    )
    logging: Logging = Field(Logging(), description="Where metrics and completions go.")

    rules: ClassVar[Rules] = (
        Rule["RunSpec"](
            cel="self.workers.nodes == 1 || !has(self.storage.accessMode)"
            " || self.storage.accessMode == 'ReadWriteMany'",
            is_broken=lambda spec: spec.workers.nodes > 1 and spec.access_mode != "ReadWriteMany",
            message="several nodes share one volume, so it must be ReadWriteMany; use that, or one node",
            field="storage.accessMode",
        ),
        Rule["RunSpec"](
            cel="!has(self.resumeFrom) || (has(self.storage.url) && !has(self.resumeFrom.claimName))"
            " || !(self.resumeFrom.folder.startsWith('s3://') || self.resumeFrom.folder.startsWith('gs://'))",
            is_broken=lambda spec: (
                spec.resume_from is not None
                and is_url(spec.resume_from.folder)
                and (spec.storage.url is None or spec.resume_from.claim_name is not None)
            ),
            message="a URL is read with the credentials of storage.url, and has no claim; set storage.url, "
            "and remove claimName",
            field="resumeFrom",
        ),
        Rule["RunSpec"](
            cel="self.benchmarks.all(a, self.benchmarks.exists_one(b,"
            " (has(a.alias) ? a.alias : a.name) == (has(b.alias) ? b.alias : b.name)))",
            is_broken=lambda spec: len({each.label for each in spec.benchmarks}) < len(spec.benchmarks),
            message="two benchmarks have the same name; tell them apart with alias",
            field="benchmarks",
        ),
        Rule["RunSpec"](
            cel="!has(self.evaluation.bestBy)"
            " || self.benchmarks.exists(b, (has(b.alias) ? b.alias : b.name) == self.evaluation.bestBy)",
            is_broken=lambda spec: (
                spec.evaluation.best_by is not None
                and all(each.label != spec.evaluation.best_by for each in spec.benchmarks)
            ),
            message="must be the alias of one of spec.benchmarks, or its name if it has none",
            field="evaluation.bestBy",
        ),
        Rule["RunSpec"](
            cel="!has(self.evaluation.patience) || size(self.benchmarks) > 0",
            is_broken=lambda spec: spec.evaluation.patience is not None and not spec.benchmarks,
            message="stopping early needs scores; add a benchmark",
            field="evaluation.patience",
        ),
    )
    modes: ClassVar[tuple[Mode, ...]] = (
        Mode("evaluation", "a benchmark", "size(self.benchmarks) > 0", lambda spec: spec.benchmarks),
        Mode(
            "hub.publisher",  # the Jobs that tidy the volume take its settings too
            "hub.repo or a benchmark",
            "has(self.hub.repo) || size(self.benchmarks) > 0",
            lambda spec: spec.has_side_jobs,
        ),
    )

    @property
    def step_size(self) -> int:
        """The number of sequences, or transitions, in one step, over all ranks."""
        training = self.training
        return self.workers.world_size * training.per_device_batch_size * training.gradient_accumulation_steps

    @property
    def datasets(self) -> Mapping[str, RowSource]:
        """The data sets of training, by the name of their source. That is empty outside a mixture."""
        return {"": self.dataset} if self.dataset else {}

    def with_datasets(self, datasets: Mapping[str, RowSource]) -> Self:
        """Takes a replacement for each of `datasets`."""
        return self.model_copy(update={"dataset": datasets.get("")})

    def for_benchmark(self, benchmark: BenchmarkBase) -> Self:
        """The spec that a benchmark takes its defaults from. In a mixture, that of the source it names."""
        return self

    @property
    def training_rewards(self) -> list[Reward]:
        return []

    def rewards_for(self, benchmark: BenchmarkBase) -> list[Reward]:
        """The rewards of this spec that grade a benchmark."""
        if benchmark.name == "workflow":
            return self.for_benchmark(benchmark).training_rewards
        return [benchmark.reward] if isinstance(benchmark, Benchmark) and benchmark.reward else []

    @property
    def training_keys(self) -> list[KeyRef]:
        """The keys of the services that training calls."""
        return key_refs([*self.training_rewards, *self.all_tools, *self._games])

    @property
    def _games(self) -> list[Game]:
        return [game for environment in self.environments for game in environment.mix]

    def keys_for(self, benchmark: BenchmarkBase) -> list[KeyRef]:
        if benchmark.name == "workflow":
            return self.for_benchmark(benchmark).training_keys
        if isinstance(benchmark, Benchmark) and benchmark.name == "environment":
            # Its puzzles are compared with training's.
            return key_refs([*(benchmark.environment.mix if benchmark.environment else ()), *self._games])
        return key_refs(self.rewards_for(benchmark))

    @property
    def service_keys(self) -> list[KeyRef]:
        """Those of training, and then those of benchmarks."""
        return [*self.training_keys, *(ref for each in self.benchmarks for ref in self.keys_for(each))]

    @property
    def trains_with_reader(self) -> bool:
        return False

    @property
    def reader_gpus(self) -> int:
        """The number of GPUs of the reader's sidecar, in each pod that has one."""
        return 0

    @property
    def environments(self) -> list[Environment]:
        return []

    @property
    def all_tools(self) -> list[Tool]:
        return []

    @property
    def uses_sessions(self) -> bool:
        return False

    @property
    def runs_code(self) -> bool:
        return self.uses_sessions or any(reward.runs_code for reward in self.training_rewards)

    @property
    def has_sidecar(self) -> bool:
        return False

    @property
    def sidecar_gpus(self) -> int:
        return 0

    @property
    def total_gpus(self) -> int:
        return self.workers.nodes * (self.workers.gpus + self.sidecar_gpus)

    @property
    def config_maps(self) -> list[str]:
        """The names of the ConfigMaps with code that training runs."""
        return [reward.config_map for reward in self.training_rewards if reward.config_map]

    def config_maps_for(self, benchmark: BenchmarkBase) -> list[str]:
        if not isinstance(benchmark, Benchmark):
            return []
        if benchmark.environment:
            return benchmark.environment.config_maps
        if benchmark.name in PLAYED:
            return self.for_benchmark(benchmark).config_maps
        return [benchmark.reward.config_map] if benchmark.reward and benchmark.reward.config_map else []

    def runs_code_for(self, benchmark: BenchmarkBase) -> bool:
        return (
            benchmark.runs_code
            or (benchmark.name in PLAYED and self.uses_sessions)
            or (benchmark.name == "workflow" and self.for_benchmark(benchmark).runs_code)
        )

    @property
    def dtype(self) -> Dtype:
        return self.model.dtype or ("bfloat16" if self.workers.gpus else "float32")

    @property
    def access_mode(self) -> AccessMode:
        return self.storage.access_mode or ("ReadWriteMany" if self.workers.nodes > 1 else "ReadWriteOnce")

    @property
    def has_side_jobs(self) -> bool:
        """Whether Jobs publish or benchmark exports. If so, only the operator removes exports."""
        return bool(self.hub.repo or self.benchmarks)

    @property
    def best_by(self) -> str | None:
        return self.evaluation.best_by or (self.benchmarks[0].label if self.benchmarks else None)

    def gpus_for(self, benchmark: BenchmarkBase) -> int:
        """The number of GPUs that each Job of this benchmark gets."""
        if benchmark.gpus is not None:
            return benchmark.gpus
        if not benchmark.runs_model:
            return 0
        return min(self.workers.gpus, 1) if self.evaluation.gpus is None else self.evaluation.gpus
